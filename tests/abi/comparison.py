"""Compares what an adapter's tables claim with what a header says."""

import ctypes
from typing import NamedTuple

import probe

UNKNOWN = "the witness does not have it"


class Claims(NamedTuple):
    """All by the vendor's names."""

    prototypes: dict
    constants: dict
    structs: dict
    prefixes: tuple = ()
    """Structs that declare only the first fields of the vendor's."""

    def names(self):
        return [*self.prototypes, *self.constants, *self.structs]


class Shape(NamedTuple):
    kind: str
    size: int
    inner: "Shape | None" = None

    def __str__(self):
        if self.kind == "pointer":
            return f"pointer to {self.inner}"
        return f"{self.kind} of {self.size} bytes" if self.size else self.kind


def differences(claims, header):
    """What is wrong, by name."""
    questions = {name: f"PROBE_FUNCTION({name})" for name in claims.prototypes}
    questions |= {name: f"PROBE_CONSTANT({name})" for name in claims.constants}
    for name, struct in claims.structs.items():
        questions[name] = f"PROBE_STRUCT({name})"
        questions |= {f"{name}.{f}": f"PROBE_FIELD({name}, {f})" for f, _ in struct._fields_}
    answers = probe.ask(header, questions)
    # A pointer to a prefix stands for a pointer to the whole.
    sizes = {claims.structs[name]: answers[name][0] for name in claims.prefixes if name in answers}

    def difference(name, *answer):
        if name in claims.prototypes:
            return _function(name, claims.prototypes[name], *answer, sizes)
        if name in claims.constants:
            return _number("the value", claims.constants[name], *answer)
        if name in claims.structs:
            size = ctypes.sizeof(claims.structs[name])
            fits = name in claims.prefixes and size <= answer[0]
            return None if fits else _number("the size", size, *answer)
        owner, field = name.split(".")
        return _field(claims.structs[owner], field, *answer)

    found = {n: difference(n, *answers[n]) if n in answers else UNKNOWN for n in questions}
    return {name: text for name, text in found.items() if text}


def _number(what, ours, theirs):
    return None if ours == theirs else f"{what} is {theirs}, not {ours}"


def _function(name, prototype, symbol, signature, sizes):
    if symbol != name:
        return f"the header calls {symbol} instead"
    if wrong := _number("the number of arguments", len(prototype.arguments), len(signature) - 1):
        return wrong
    for place, ctype in enumerate((prototype.result, *prototype.arguments)):
        what = f"argument {place}" if place else "the result"
        if wrong := _type(what, _our_shape(ctype, sizes), _their_shape(signature[place])):
            return wrong
    return None


def _field(struct, name, offset, shape):
    ours = _our_shape(dict(struct._fields_)[name], {})
    misplaced = _number("the offset", getattr(struct, name).offset, offset)
    return misplaced or _type("the type", ours, _their_shape(shape))


def _type(what, ours, theirs):
    return None if _agree(ours, theirs) else f"{what} is {theirs}, not {ours}"


def _agree(ours, theirs):
    if ours.size != theirs.size:
        return False
    if theirs.kind in ("enum", "char"):  # The compiler chooses their sign.
        return ours.kind in ("signed", "unsigned", theirs.kind)
    if ours.kind != theirs.kind:
        return False
    if ours.inner is None or ours.inner.kind == "opaque":  # `c_void_p` is any pointer.
        return True
    if theirs.inner.kind == "opaque":  # A `void *` may receive a value, but a handle is no `T **`.
        return ours.inner.kind != "pointer"
    return _agree(ours.inner, theirs.inner)


def _their_shape(triple):
    kind, size, inner = triple
    return Shape(kind, size, inner and _their_shape(inner))


def _our_shape(ctype, sizes):
    if ctype is None:
        return Shape("opaque", 0)
    size = ctypes.sizeof(ctype)
    if issubclass(ctype, ctypes.Structure):
        return Shape("struct", size)
    if issubclass(ctype, ctypes.Array):
        return Shape("array", size, _our_shape(ctype._type_, sizes))
    if issubclass(ctype, ctypes._Pointer):
        target = _our_shape(ctype._type_, sizes)
        return Shape("pointer", size, target._replace(size=sizes.get(ctype._type_, target.size)))
    if ctype in (ctypes.c_void_p, ctypes.c_char_p):
        target = ctypes.c_char if ctype is ctypes.c_char_p else None
        return Shape("pointer", size, _our_shape(target, sizes))
    codes = {"char": "c", "float": "fd", "signed": "bhilq", "unsigned": "?BHILQ"}
    return Shape(next(kind for kind in codes if ctype._type_ in codes[kind]), size)
