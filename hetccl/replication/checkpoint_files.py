"""The format of one checkpoint: a folder with a file for each shard of the replica that saved it.

A file is numpy's `.npz`, a zip archive with a CRC-32 for each entry. It holds a header as JSON, and
the shard's part of each array as bytes. Nothing is pickled.
"""

import contextlib
import json
import os
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from hetccl.elastic.protocol import fingerprints
from hetccl.elastic.shards import Shard
from hetccl.elastic.state import Bytes, JobState, Layout, bytes_of
from hetccl.engine.errors import MismatchError

VERSION = 1
DAMAGE = (OSError, EOFError, ValueError, KeyError, TypeError, RuntimeError, zipfile.BadZipFile)
"""What reading a damaged checkpoint may raise."""
_FILE = re.compile(r"shard-\d+-of-(\d+)\.npz")


class Snapshot(NamedTuple):
    """One shard's copy of the state on the host, which training no longer changes."""

    shard: Shard
    header: dict[str, Any]
    arrays: list[Bytes]

    @classmethod
    def of(cls, state: JobState) -> "Snapshot":
        layout, arrays = state.pack()
        header = {"version": VERSION, "facts": state.facts(), "layout": layout}
        copies = [bytes_of(x).copy() if getattr(x, "is_cpu", True) else bytes_of(x) for x in arrays]
        return cls(state.shard, header, copies)

    def write(self, folder: Path) -> bool:
        """Writes this shard's file durably. Returns whether all shards' files are then there."""
        path = _path(folder, self.shard)
        partial = path.with_suffix(".partial")
        entries: dict[str, Any] = {str(number): raw for number, raw in enumerate(self.arrays)}
        entries["header"] = np.frombuffer(json.dumps(self.header).encode(), np.uint8)
        with open(partial, "wb") as file:
            np.savez(file, **entries)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(path)
        total = self.shard.total
        return all(_path(folder, Shard(number, total)).exists() for number in range(total))


def read(folder: Path, state: JobState) -> tuple[Layout, list[Bytes]]:
    """This shard's part of the state, from a checkpoint with any number of shards."""
    totals = [int(found[1]) for path in folder.iterdir() if (found := _FILE.fullmatch(path.name))]
    if not totals:
        raise ValueError("it has no shard's file")
    own, writers = state.shard, totals[0]
    with contextlib.ExitStack() as stack:
        paths = (_path(folder, Shard(number, writers)) for number in range(writers))
        files = [stack.enter_context(np.load(path)) for path in paths]
        layout = _read_header(folder, files[own.number % writers], state)
        arrays = []
        dims = state.split_dims(layout.specs)
        for index, (spec, dim) in enumerate(zip(layout.specs, dims, strict=True)):
            wanted = own.box(spec.shape, dim)
            arrays.append(spec.allocate(wanted))
            for number, part in spec.sources(wanted, own, writers).items():
                held = Shard(number, writers).box(spec.shape, spec.dim)
                stored = files[number][str(index)].reshape(*held.shape, spec.itemsize)
                arrays[-1][part.index_in(wanted)] = stored[part.index_in(held)]
    return layout, arrays


def _read_header(folder: Path, file: Any, state: JobState) -> Layout:
    header = json.loads(file["header"].tobytes())
    if header["version"] != VERSION:
        raise MismatchError(
            f"the checkpoint {folder} has version {header['version']}, and this hetccl reads "
            f"{VERSION}; upgrade hetccl"
        )
    if header["facts"] != state.facts():
        difference = fingerprints.difference("\n".join(header["facts"]), "\n".join(state.facts()))
        raise MismatchError(
            f"the checkpoint {folder} has {difference}; build the same model, optimizer and state, "
            "or name another folder"
        )
    return msgspec.convert(header["layout"], Layout)


def _path(folder: Path, shard: Shard) -> Path:
    return folder / f"shard-{shard.number}-of-{shard.total}.npz"
