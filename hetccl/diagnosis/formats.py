"""Reads records from JSON, and writes and reads the files of records that a job leaves."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from hetccl.diagnosis.records import FORMAT, Record
from hetccl.engine.errors import UsageError

_Value = TypeVar("_Value")
MAX_BYTES = 16 << 20
"""The largest size of one record, in a file or in a message."""
_ADDED_LATER = ("corrupted",)  # The records of 0.3.0 lack these fields.


def parse(kind: type[_Value], raw: object) -> _Value:
    """Convert decoded JSON to a record or a verdict. Raises `ValueError` if it is not one."""
    try:
        value = msgspec.convert(raw, kind)
        _require_every_field(raw, msgspec.to_builtins(value))
    except (msgspec.ValidationError, ValueError) as error:
        raise ValueError(f"it is no {kind.__name__.lower()}: {error}") from error
    return value


def _require_every_field(raw: Any, complete: object) -> None:
    """Raise `ValueError` if msgspec had to fill in a default to make `complete` from `raw`.

    Every field is always written, so a missing one is damage, and its default could mislead.
    """
    if isinstance(complete, dict):
        for key, value in complete.items():
            if key in _ADDED_LATER and key not in raw:
                continue
            if key not in raw:
                raise ValueError(f"the field `{key}` is missing")
            _require_every_field(raw[key], value)
    elif isinstance(complete, list | tuple):
        if len(raw) != len(complete):
            raise ValueError(f"an array has {len(raw)} items instead of {len(complete)}")
        for raw_item, item in zip(raw, complete, strict=True):
            _require_every_field(raw_item, item)


def save(record: Record, folder: Path) -> None:
    """Replace the process's file atomically. Only its owner can read it."""
    with tempfile.NamedTemporaryFile("w", dir=folder, prefix=".", delete=False) as file:
        try:
            file.write(json.dumps({"format": FORMAT, **msgspec.to_builtins(record)}))
            file.close()
            Path(file.name).replace(folder / f"hetccl-{record.peer.process_id:016x}.json")
        finally:
            Path(file.name).unlink(missing_ok=True)


def load(folder: Path) -> list[list[Record]]:
    """Return the records of each job that has used the folder, the latest job first."""
    jobs: dict[str, list[Record]] = defaultdict(list)
    for path in sorted(folder.glob("hetccl-*.json")):
        record = _read(path)
        jobs[record.job].append(record)
    if not jobs:
        raise UsageError(f"{folder} has no records; run the job with HETCCL_RECORDS={folder}")
    return sorted(jobs.values(), key=lambda job: -max(record.date for record in job))


def _read(path: Path) -> Record:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
        raw = json.loads(path.read_bytes())
        if isinstance(raw, dict) and raw.get("format", FORMAT) != FORMAT:
            raise UsageError(
                f"{path} has format {raw['format']}, and this hetccl reads {FORMAT}; use the "
                "hetccl that wrote it"
            )
        return parse(Record, raw)
    except UsageError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path} ({error}); move it out of the folder") from error
