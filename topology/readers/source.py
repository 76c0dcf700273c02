"""A file that is being read, and values that know which of its lines they came from."""

import io
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, cast
from unicodedata import normalize

import yaml

from hetccl.engine.errors import UsageError
from hetccl.topology import hostlists

_MAX_BYTES = 16 << 20
_MAX_DEPTH = 16
_MAX_VALUES = 1_000_000
_MAX_PAIRS = 64  # A line with more has a key that is unknown or repeated among the first.
MAX_LEVELS = 32
MAX_LINES = 100_000
_PAIR = re.compile(r'([\w-]+)\s*=(?:\s+(?![\w-]+\s*=))?("[^"]*"|(?:,\s+(?![\w-]+\s*=)|\S)*+)\s*')
_LINE = re.compile(r"(?=\S)(?:[^\n]*\\[^\S\n]*\n)*+[^\n]*")  # With the lines that continue it.
# Open MPI also takes C's comments. They start a word here, since a path may hold the same marks.
_COMMENT = re.compile(
    r"#[^\n]*+(?:\s*+#[^\n]*+)*+|(?<!\S)(?://[^\n]*|/\*(?:(?!/\*).)*?\*/)", re.DOTALL
)


class Source:
    """The text of one file, which can be read as lines or as YAML."""

    def __init__(self, file: str | os.PathLike[str], if_large: str = "use host ranges") -> None:
        """`if_large` is the advice for a file that is past the limit."""
        self.name = os.fspath(file)
        try:
            with open(file, "rb") as stream:
                data = stream.read(_MAX_BYTES + 1)
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror}") from None
        if len(data) > _MAX_BYTES:
            raise UsageError(f"{self.name} is over {_MAX_BYTES >> 20} MiB; {if_large}")
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()
        self.text = normalize("NFC", text.replace("\ufeff", ""))  # Joined files have many BOMs.
        self.name_counts = defaultdict[str, int](int)
        """The number of names read so far, by their syntax, so that hosts count apart."""

    def lines(self) -> Iterator["SourceValue"]:
        """Yields the lines that hold more than a comment.

        A backslash at its end continues a line.
        """
        bare = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), self.text)
        number, position = 1, 0
        for found in _LINE.finditer(bare):
            number += bare.count("\n", position, found.start())
            position, text = found.start(), found[0]
            if "\\" in text:
                text = "".join(part.strip().removesuffix("\\") for part in text.split("\n"))
            if text := text.strip():
                yield SourceValue(self, number, text)

    def yaml(self) -> "SourceValue":
        """Parses the text as YAML. Scalars stay text, so that `no` and `01` are ordinary names."""
        try:
            return self._compose()
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = " ".join(filter(None, (error.context, error.problem)))
        except yaml.reader.ReaderError as error:
            line = self.text.count("\n", 0, error.position) + 1
            problem = error.reason
        raise SourceValue(self, line, "").error(
            f"this is not YAML ({problem}); indent with spaces, and quote a range inside {{}} or []"
        )

    def _compose(self) -> "SourceValue":
        """Like `yaml.compose`, whose nodes take five times the memory, and which has no limits."""
        documents: list[SourceValue] = []
        parents: list[tuple[list[SourceValue], str | None, int]] = []
        anchors: dict[str, tuple[SourceValue, int]] = {}
        items, count = documents, 0
        for event in cast(Any, yaml.parse(self.text, yaml.CBaseLoader)):
            kind, line = type(event), event.start_mark.line + 1
            count += 1
            if kind is yaml.ScalarEvent:
                is_null = event.value in ("null", "~") and not event.style
                items.append(
                    SourceValue(self, line, _Null(event.value) if is_null else event.value)
                )
                if event.anchor:
                    anchors[event.anchor] = items[-1], 1
            elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
                inner: list[SourceValue] = _Pairs() if kind is yaml.MappingStartEvent else []
                items.append(SourceValue(self, line, inner))
                parents.append((items, event.anchor, count))
                items = inner
                if len(parents) > _MAX_DEPTH:
                    raise yaml.MarkedYAMLError(problem="too deep", problem_mark=event.start_mark)
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                items, anchor, first = parents.pop()
                count -= 1
                if anchor:
                    anchors[anchor] = items[-1], count - first + 1
            elif kind is yaml.AliasEvent:
                if event.anchor not in anchors:
                    problem = "found undefined alias"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
                value, size = anchors[event.anchor]
                items.append(value)
                count += size
            elif kind is yaml.DocumentStartEvent and documents:
                problem = "found another document"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
            if count > _MAX_VALUES:
                message = f"the file passes the limit of {_MAX_VALUES:,} values; use host ranges"
                raise SourceValue(self, line, "").error(message)
        return documents[0] if documents else SourceValue(self, 1, "")


class _Null(str):
    """A YAML null, which is a name like any other where it is not the value of a key."""


class _Pairs(list["SourceValue"]):
    """A YAML mapping: a key, its value, the next key, and so on."""


class SourceValue(NamedTuple):
    """A piece of text, a list or a mapping, with the file and line that its errors name."""

    source: Source
    line: int
    raw: "str | list[SourceValue]"

    def of(self, text: str) -> "SourceValue":
        """Wraps a part of this value's text."""
        return SourceValue(self.source, self.line, text)

    @property
    def is_list(self) -> bool:
        return type(self.raw) is list

    @property
    def where(self) -> str:
        return f"{self.source.name}:{self.line}"

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self.where}: {message}")

    @property
    def text(self) -> str:
        if not isinstance(self.raw, str):
            raise self.error("expected a single value, not a list or keys")
        return self.raw.strip()

    def name(self) -> str:
        names = self.names()
        if len(names) != 1:
            raise self.error(f"expected one name, not {self.text[:80]!r}")
        return names[0]

    def hosts(self, part: str | None = None) -> list[str]:
        """The hosts that this value lists, or that a part of its text does."""
        return self.names(hostlists.HOST_NAME, part)

    def names(
        self, syntax: re.Pattern[str] = hostlists.ANY_NAME, part: str | None = None
    ) -> list[str]:
        text = self.raw if part is None else part
        if not isinstance(text, str):
            text = ",".join(item.text for item in self.items())
        counts, kind = self.source.name_counts, syntax.pattern
        try:
            names = hostlists.expand(text, hostlists.MAX_HOSTS - counts[kind], syntax)
        except UsageError as error:
            raise self.error(str(error)) from None
        counts[kind] += len(names)
        return names

    def integer(self) -> int:
        if not (self.text.isdecimal() and len(self.text) < 8):
            raise self.error(f"expected a whole number below ten million, not {self.text[:80]!r}")
        return int(self.text)

    def number(self) -> float:
        text = self.text
        try:
            if 0 < float(text) < math.inf:
                return float(text)
        except ValueError:
            pass
        raise self.error(f"expected a number above 0, with no unit, not {text[:80]!r}")

    def choice(self, choices: Collection[str]) -> str:
        text = self.text.lower()
        if text not in choices:
            raise self.error(f"{self.text[:80]!r} is not known here; use {', '.join(choices)}")
        return text

    def flag(self) -> bool:
        return self.choice(("true", "false", "yes", "no")) in ("true", "yes")

    def items(self) -> list["SourceValue"]:
        """The items of a list. Any other value is one item, or none if it is empty."""
        if type(self.raw) is list:
            return self.raw
        return [] if self.raw == "" else [self]

    def keys(self, *required: str, others: Collection[str] = ()) -> dict[str, "SourceValue"]:
        """A mapping's values, by their keys in lower case. A null counts as left out."""
        if not isinstance(self.raw, _Pairs):
            raise self.error(f"expected keys, such as `{(*required, *others)[0]}: ...`")
        pairs = zip(self.raw[::2], self.raw[1::2], strict=True)
        given = (pair for pair in pairs if not isinstance(pair[1].raw, _Null))
        return self.fields(given, *required, others=others)

    def pairs(self) -> list[tuple["SourceValue", "SourceValue"]]:
        """The keys and values of a line like `Key=value Other = "value"`."""
        text = self.text
        found: list[tuple[SourceValue, SourceValue]] = []
        start = 0
        while start < len(text) and len(found) < _MAX_PAIRS:
            pair = _PAIR.match(text, start)
            if not pair:
                raise self.error(f"expected KEY=VALUE, not {text[start : start + 80]!r}")
            key, value = pair.groups()
            found.append((self.of(key), self.of(value.strip('"'))))
            start = pair.end()
        return found

    def fields(
        self,
        pairs: Iterable[tuple["SourceValue", "SourceValue"]],
        *required: str,
        others: Collection[str] = (),
    ) -> dict[str, "SourceValue"]:
        found, known = {}, (*required, *others)
        for key, value in pairs:
            name = key.choice(known)
            if name in found:
                raise key.error(f"{name} is given twice; keep one")
            found[name] = value
        for name in required:
            if name not in found or found[name].raw == "":
                raise self.error(f"{name} is missing; add it")
        return found
