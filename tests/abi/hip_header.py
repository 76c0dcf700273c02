"""Makes a header out of hip-python, since no wheel has HIP's or RCCL's own.

Its Cython declarations were generated from those headers, and its modules compiled against them.
The first give the types, and the second the constants' values.
"""

import enum
import re

from probe import Header
from witnesses import fetched, import_binding

_MODULES = ("hip", "rccl")


def hip_header(names):
    """Declares those of the names that hip-python knows, and the types that they use."""
    folder = fetched("bindings") / "rocm" / "bindings"
    cython = "".join((folder / f"cy{module}.pxd").read_text() for module in _MODULES)
    declarations = dict(_declarations(re.sub(r"(?m)^\s*#.*\n", "", cython))) | dict(_constants())
    lines = ["#include <stddef.h>", "#include <stdint.h>"]

    def declare(name):
        if declaration := declarations.pop(name, None):
            for word in re.findall(r"\w+", declaration):
                declare(word)
            lines.append(declaration)

    for name in names:
        declare(name)
    return Header("\n".join(lines))


def _declarations(cython):
    for name in re.findall(r"(?m)^ +c(?:type)?def enum (\w+):", cython):
        yield name, f"enum {name} {{}};"
    records = r"(?m)^ +c(?:type)?def (struct|union) (\w+):\n((?: {8}.*\n)+)"
    for kind, name, body in re.findall(records, cython):
        fields = "".join(f"{line};" for line in body.splitlines())
        yield name, f"{kind} {name};" if body.strip() == "pass" else f"{kind} {name} {{{fields}}};"
    for meaning, name in re.findall(r"(?m)^ +ctypedef ([\w *]+) (\w+)$", cython):
        yield name, f"typedef {meaning} {name};"
    for typedef, name in re.findall(r"(?m)^ +c(typedef [\w *]+\(\*(\w+)\) ?\(.*\))", cython):
        yield name, f"{typedef};"
    for function, name in re.findall(r"(?m)^cdef ([\w *]+ (\w+)\(.*\)) (?:no)?except", cython):
        yield name, f"{function};"


def _constants():
    for module in _MODULES:
        for name, value in vars(import_binding(f"rocm.bindings.{module}")).items():
            members = value.__members__ if isinstance(value, enum.EnumMeta) else {name: value}
            for member, number in members.items():
                if isinstance(number, int):
                    yield member, f"constexpr auto {member} = {int(number)};"
