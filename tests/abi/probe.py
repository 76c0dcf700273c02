"""Asks the C++ compiler what a header says about some names."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from witnesses import COMPILER


class Header(NamedTuple):
    text: str
    folders: tuple[Path, ...] = ()


def ask(header, questions):
    """Runs the macros of `probe.hpp`, given by name. Names that the header lacks get no answer."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "probe")
        if errors := _compile(header, questions, program):
            refused = set(re.findall(r"^question (\S+?):\d", errors, re.MULTILINE))
            known = {name: line for name, line in questions.items() if name not in refused}
            errors = _compile(header, known, program)
            assert not errors, errors
        lines = subprocess.check_output([program], text=True).splitlines()
    return {name: answer for name, *answer in map(json.loads, lines)}


def _compile(header, questions, program):
    # Each question poses as a file, so that an error names it.
    body = "".join(f'#line 1 "question {name}"\n{line};\n' for name, line in questions.items())
    source = f'{header.text}\n#include "probe.hpp"\nint main() {{\n{body}}}\n'
    includes = [f"-I{folder}" for folder in (Path(__file__).parent, *header.folders)]
    command = [COMPILER, "-std=c++20", "-w", *includes, "-x", "c++", "-", "-o", program]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    return result.stderr if result.returncode else ""
