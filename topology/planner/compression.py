"""When a collective is compressed, and the steps that encode and decode a rank's slices."""

from collections.abc import Hashable, Iterator

from hetccl.engine.compression import Codec
from hetccl.engine.schedule import NOTHING, Decode, Encode, Region, Space
from hetccl.topology.collective import Collective
from hetccl.topology.group_topology import GroupTopology
from hetccl.topology.planner.arithmetic import Arithmetic
from hetccl.topology.planner.builder import Builder
from hetccl.topology.planner.layout import Layout, Slice, overlaps


def codec_for(topology: GroupTopology, call: Collective) -> Codec | None:
    """None if nothing crosses a border, if it saves nothing, or if a device lacks the type."""
    if call.compress is None or len(topology.islands) == 1:
        return None
    codec, arithmetic = Codec(call.compress, call.dtype), Arithmetic(call, topology.size)
    devices = (island for island in topology.islands if not island.capabilities.on_host)
    return codec if codec.ratio < 1 and all(map(arithmetic.stays_on_device, devices)) else None


class Coder:
    """Adds one rank's steps between its slices and their encoded form, which the engine moves.

    Slices begin at whole blocks of their chunk. So an island can pass on what it has received, and
    each rank gets whole blocks, however the islands cut the chunk.
    """

    def __init__(self, build: Builder, codec: Codec, rank: int, slice_bytes: int) -> None:
        self._build, self._codec, self._rank, self._slice_bytes = build, codec, rank, slice_bytes

    def buffer(self, name: Hashable, nbytes: int) -> Region:
        """Room for a slice of `nbytes`, encoded, where the engine reaches it."""
        return self._slot(Space.SCRATCH if self._build.on_host else Space.STAGING, name, nbytes)

    def encode(self, name: Hashable, plain: Region) -> Region:
        """Returns the buffer of that name, which then holds the slice."""
        encoded = self.buffer(name, plain.nbytes)
        if plain.nbytes:
            target = self._within_reach(encoded, plain)
            self._build.add(Encode(target, plain, self._codec, self._work(plain), self._rank))
            self._build.copy(encoded, target)
        return encoded

    def decode(self, plain: Region, encoded: Region) -> None:
        if plain.nbytes:
            source = self._within_reach(encoded, plain)
            self._build.copy(source, encoded)
            self._build.add(Decode(plain, source, self._codec, self._work(plain)))

    def parts(self, mine: Slice, encoded: Region, others: Layout) -> Iterator[tuple[int, Region]]:
        """The parts of an encoded slice that each rank has in `others`."""
        size = self._codec.encoded_bytes
        for rank, part in overlaps(mine, Region(encoded.space, 0, mine.nbytes), others):
            yield rank, encoded.part(size(part.offset), size(part.nbytes))

    def _within_reach(self, encoded: Region, plain: Region) -> Region:
        """A device cannot compute on pinned memory."""
        if self._build.on_host or self._build.direct:
            return encoded
        return self._slot(Space.SCRATCH, "on the device", plain.nbytes)

    def _slot(self, space: Space, name: Hashable, nbytes: int) -> Region:
        size = self._codec.encoded_bytes
        if not nbytes:
            return NOTHING
        return self._build.buffer(space, ("encoded", name), size(self._slice_bytes)).part(
            0, size(nbytes)
        )

    def _work(self, plain: Region) -> Region:
        size = self._codec.work_bytes
        if self._build.on_host or not size(plain.nbytes):
            return NOTHING
        return self._build.buffer(Space.SCRATCH, "work", size(self._slice_bytes)).part(
            0, size(plain.nbytes)
        )
