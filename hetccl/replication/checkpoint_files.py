"""The format of one checkpoint: a folder with a file for each shard of the replica that saved it.

A file is an uncompressed zip archive, which has a CRC-32 for each entry. It holds a header as JSON,
and the bytes of the shard's part of each array. Nothing is pickled.
"""

import contextlib
import json
import os
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from hetccl.elastic.protocol import fingerprints
from hetccl.elastic.shards import Shard
from hetccl.elastic.state import Bytes, JobState, Layout, bytes_of
from hetccl.engine.errors import MismatchError

VERSION = 1
DAMAGE = (
    *(OSError, EOFError, ValueError, KeyError, RuntimeError),
    *(zipfile.BadZipFile, struct.error, zlib.error),
)
"""What reading a damaged checkpoint may raise."""
_FILE = re.compile(r"shard-\d+-of-(\d+)\.zip")


class Snapshot(NamedTuple):
    """One shard's copy of the state on the host, which training no longer changes."""

    shard: Shard
    header: dict[str, Any]
    arrays: dict[int, Bytes]

    @classmethod
    def of(cls, state: JobState) -> "Snapshot":
        layout, arrays = state.pack()
        header = {"version": VERSION, "facts": state.facts(), "layout": layout}
        copies = {
            index: bytes_of(array).copy() if getattr(array, "is_cpu", True) else bytes_of(array)
            for index, (spec, array) in enumerate(zip(layout.specs, arrays, strict=True))
            if spec.is_each_shards_own or state.shard.number == 0
        }
        return cls(state.shard, header, copies)

    def write(self, folder: Path) -> bool:
        """Writes this shard's file durably. Returns whether all shards' files are then there."""
        path = _path(folder, self.shard)
        partial = path.with_suffix(".partial")
        try:
            with open(partial, "wb") as file:
                with zipfile.ZipFile(file, "w") as archive:
                    archive.writestr("header", json.dumps(self.header))
                    for index, raw in self.arrays.items():
                        archive.writestr(str(index), raw.data)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(path)
        finally:  # On a full disk, it would keep the next one from being written too.
            partial.unlink(missing_ok=True)
        total = self.shard.total
        return all(_path(folder, Shard(number, total)).exists() for number in range(total))


def holds_only_shards(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return bool(names) and all(map(_FILE.fullmatch, names))


def read(folder: Path, state: JobState) -> tuple[Layout, list[Bytes]]:
    """This shard's part of the state, from a checkpoint with any number of shards."""
    totals = [int(found[1]) for path in folder.iterdir() if (found := _FILE.fullmatch(path.name))]
    if not totals:
        raise ValueError("it has no shard's file")
    own, writers = state.shard, totals[0]
    with contextlib.ExitStack() as stack:
        paths = (_path(folder, Shard(number, writers)) for number in range(writers))
        files = [stack.enter_context(zipfile.ZipFile(path)) for path in paths]
        layout = _read_header(folder, files[own.number % writers], state)
        arrays = []
        dims = state.split_dims(layout.specs)
        for index, (spec, dim) in enumerate(zip(layout.specs, dims, strict=True)):
            wanted = own.box(spec.shape, dim)
            arrays.append(spec.allocate(wanted))
            for number, part in spec.sources(wanted, own, writers).items():
                held = Shard(number, writers).box(spec.shape, spec.dim)
                raw = np.frombuffer(files[number].read(str(index)), np.uint8)
                stored = raw.reshape(*held.shape, spec.itemsize)
                arrays[-1][part.index_in(wanted)] = stored[part.index_in(held)]
    return layout, arrays


def _read_header(folder: Path, file: zipfile.ZipFile, state: JobState) -> Layout:
    header = json.loads(file.read("header"))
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
    return folder / f"shard-{shard.number}-of-{shard.total}.zip"
