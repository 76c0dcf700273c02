"""Host ranges as Slurm writes them, such as `gpu[01-16,20],login`."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, groupby
from string import digits

import bracex

from hetccl.engine.errors import UsageError

MAX_HOSTS = 1_000_000
_MAX_NAME = 255
_LONG_NUMBER = re.compile(r"\d{19}")
_TERM = re.compile(r"(?:[^,\s\[]|\[[^\]]*\]?)++")
_PLAIN = re.compile(rf"\w[\w.+-]{{0,{_MAX_NAME - 1}}}", re.ASCII)  # A name of any kind.
_BRACKET = re.compile(r"\[\s*(\d+(?:-\d+)?(?:\s*,\s*\d+(?:-\d+)?)*)\s*\]", re.ASCII)
_SPAN = re.compile(r"(\d+)(?:-(\d+))?")
HOST_NAME = re.compile(r"\w[\w.+-]*|[\da-f]*(:[\da-f.]*){2,7}", re.IGNORECASE)
"""Matches a host's name or an IPv6 address. It is strict, since launchers hand these to a shell."""
ANY_NAME = re.compile(r"[^\[\]]+")


def expand(text: str, limit: int = MAX_HOSTS, syntax: re.Pattern[str] = ANY_NAME) -> list[str]:
    """Lists each name once, in the written order. Refuses more than `limit` before making any."""
    if limit > 0 and _PLAIN.fullmatch(text):  # A large file has little else.
        return [text]
    terms, count = [], 0
    for found in _TERM.finditer(text):
        terms.append(term := found[0])
        count += 1 if _PLAIN.fullmatch(term) else _count(term, syntax)
        if count > limit:
            raise UsageError(
                f"{text[:80]!r} passes the limit of {MAX_HOSTS:,} names in all; check its ranges"
            )
    return list(dict.fromkeys(chain.from_iterable(map(_names, terms))))


def _count(term: str, syntax: re.Pattern[str]) -> int:
    """Checks one term of a list, and returns the number of names that it expands to."""
    plain = _BRACKET.sub("0", term)
    brackets = _BRACKET.findall(term)
    if len(plain) > _MAX_NAME or not (plain.isprintable() and syntax.fullmatch(plain)):
        raise UsageError(f"{term[:80]!r} is neither a name nor a range; write it like n[01-16,20]")
    if any(map(_LONG_NUMBER.search, brackets)):
        raise UsageError(f"{term[:80]!r} has a number past the limit of 18 digits; check it")
    sizes = [[int(b or a) - int(a) + 1 for a, b in _SPAN.findall(text)] for text in brackets]
    if any(min(spans) < 1 for spans in sizes):
        raise UsageError(f"{term[:80]!r} is a bad range, which falls; write it like n[01-16]")
    return math.prod(map(sum, sizes))


def _names(term: str) -> Iterable[str]:
    """Expands one term.

    bracex takes a shell's braces, and keeps the written order as Slurm does.
    """
    if "[" not in term:
        return [term]
    pieces = _BRACKET.split(term)
    pieces[::2] = (re.sub(r"\W", r"\\\g<0>", text) for text in pieces[::2])
    pieces[1::2] = map(_braces, pieces[1::2])
    return bracex.iexpand("".join(pieces), limit=0)


def _braces(bracket: str) -> str:
    """Rewrites the inside of a bracket as a shell's braces.

    Slurm pads only to the first number's width, so `01-100` is two of a shell's ranges.
    """
    spans = []
    for first, last in _SPAN.findall(bracket):
        end = int(last or first)
        wider = 10 ** len(first)
        spans.append(f"{{{first}..{min(end, wider - 1)}}}")
        if end >= wider:
            spans.append(f"{{{wider}..{end}}}")
    return f"{{{','.join(spans)}}}" if len(spans) > 1 else spans[0]


@dataclass(slots=True)
class _NameRun:
    """Names that count up. Both numbers are empty for a name that ends in none."""

    stem: str
    first: str
    last: str

    def span(self) -> str:
        return self.first if self.first == self.last else f"{self.first}-{self.last}"


def fold(names: Iterable[str]) -> str:
    """Writes names as a host list, in order. Ranges come only at the end, as any Slurm takes."""
    terms = []
    for (stem, numbered), runs in groupby(_runs(names), lambda run: (run.stem, bool(run.first))):
        if not numbered:
            terms.append(stem)
            continue
        spans = ",".join(run.span() for run in runs)
        terms.append(stem + spans if spans.isdecimal() else f"{stem}[{spans}]")
    return ",".join(terms)


def _runs(names: Iterable[str]) -> list[_NameRun]:
    runs: list[_NameRun] = []
    stem = following = ""
    for name in names:
        if following and name == stem + following:
            number = following
            runs[-1].last = number
        else:
            stem = name if _LONG_NUMBER.search(name) else name.rstrip(digits)
            number = name[len(stem) :]
            runs.append(_NameRun(stem, number, number))
        following = str(int(number) + 1).zfill(len(number)) if number else ""
    return runs
