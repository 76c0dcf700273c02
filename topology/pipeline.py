"""The three-stage pipeline.

A chunk passes through three phases, `LAG` rounds apart. Islands that have some of it contribute
that to its owner. The owner finishes it, and sends the result on. The other islands receive it.
Every rank walks the same rounds in the same order, and waits only for what was sent in an earlier
round, so the schedule runs even on a device that does one thing at a time.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from hetccl.engine.schedule import (
    NOTHING,
    Call,
    Fill,
    Primitive,
    Recv,
    Region,
    Schedule,
    Send,
    Space,
    Vote,
)
from hetccl.topology import chunks
from hetccl.topology.arithmetic import Arithmetic
from hetccl.topology.chunks import Chunk, End
from hetccl.topology.cluster import Cluster, Island
from hetccl.topology.collective import Collective
from hetccl.topology.layout import EMPTY, Layout, rotate, shared, split
from hetccl.topology.stages import Stages
from hetccl.topology.tuning import DEPTH, LAG, Tuning, chunk_bytes


class _Turn(NamedTuple):
    chunk: Chunk
    slot: Hashable
    """Names its buffers, which the chunk `DEPTH` rounds later uses again."""
    tag: int
    """Of its partials. The result's is one more."""


def plan_pipeline(cluster: Cluster, call: Collective, rank: int, tuning: Tuning) -> Schedule:
    return _Pipeline(cluster, call, rank, tuning).plan()


class _Pipeline:
    def __init__(self, cluster: Cluster, call: Collective, rank: int, tuning: Tuning) -> None:
        self._cluster, self._call, self._rank = cluster, call, rank
        self._island = cluster.island_of[rank]
        self._how = None if call.op is None else Arithmetic(call, cluster.size).how
        size = chunk_bytes(cluster, call, chunks.total_bytes(cluster, call), tuning)
        self._small = chunks.is_small(cluster, call, size, tuning)
        self._rounds = chunks.cut(cluster, call, size, tuning)
        by_size = {chunk.nbytes: chunk for batch in self._rounds for chunk in batch}
        slices = (s for c in by_size.values() for s in self._held(self._island, c).values())
        self._stages = Stages(cluster, call, rank, max(by_size), max(s.nbytes for s in slices))
        self._build = self._stages.build
        self._border_is_filled = False
        self._partial = NOTHING  # The last one sent. With several owners there is only one chunk.

    def plan(self) -> Schedule:
        self._build.add(Vote())
        places = {island: place for place, island in enumerate(self._cluster.islands)}
        for now in range(len(self._rounds) + 2 * LAG):
            for age, phase in enumerate((self._contribute, self._finish, self._receive)):
                index = now - age * LAG
                batch = self._rounds[index] if 0 <= index < len(self._rounds) else ()
                for chunk in batch:
                    place = places[chunk.owners[0]]
                    tag = 2 * (index * len(places) + place)
                    phase(_Turn(chunk, (index % DEPTH, place), tag))
        if self._may_share_garbage():
            self._build.add(Vote(1), after=self._build.host_writers())
        return self._build.finish()

    def _may_share_garbage(self) -> bool:
        """A rank that fails lets its stream run on, and spread data that never arrived.

        So where ranks share a library, none reports success until all have their data.
        """
        islands = self._cluster.islands
        shares = any(len(i.ranks) > 1 and not i.capabilities.on_host for i in islands)
        return shares and (len(islands) > 1 or self._how is not None)

    def _contribute(self, turn: _Turn) -> None:
        chunk = turn.chunk
        if self._island not in self._islands(chunk.source) or chunk.owners == (self._island,):
            return
        held = self._held(self._island, chunk)
        partial = self._stages.collect(chunk, held, self._scratch("partial", turn, held))
        others = [owner for owner in chunk.owners if owner is not self._island]
        landings = [self._landing(owner, self._island, chunk) for owner in others]
        self._send(partial, held, landings, turn.tag, ("partial", turn.slot))
        self._partial = partial

    def _finish(self, turn: _Turn) -> None:
        chunk = turn.chunk
        if self._island not in chunk.owners:
            return
        held = self._held(self._island, chunk)
        dst = self._destination("result", turn, held)
        if self._how is not None:
            if self._uses_border_communicator(self._island):
                self._reduce_on_border(turn, held, dst)
            else:
                self._reduce_alone(turn, held, dst)
        elif (source := self._islands(chunk.source)[0]) is self._island:
            dst = self._stages.collect(chunk, held, dst)
        else:
            self._recv(dst, held, source, turn, turn.tag, "result")
        sinks = [self._held(island, chunk) for island in self._receivers(chunk)]
        self._send(dst, held, sinks, turn.tag + 1, ("result", turn.slot))
        if self._island in self._islands(chunk.sink):
            self._stages.spread(chunk, held, dst)

    def _receive(self, turn: _Turn) -> None:
        chunk = turn.chunk
        if self._island in chunk.owners or self._island not in self._islands(chunk.sink):
            return
        held = self._held(self._island, chunk)
        dst = self._destination("arrival", turn, held)
        if self._island in self._receivers(chunk):
            self._recv(dst, held, chunk.owners[0], turn, turn.tag + 1, "arrival")
        else:
            dst = self._stages.collect(chunk, held, dst)
        self._stages.spread(chunk, held, dst)

    def _reduce_alone(self, turn: _Turn, held: Layout, dst: Region) -> None:
        """The remote partials land on the rank that holds the local one."""
        assert self._stages.arithmetic is not None
        if len(turn.chunk.owners) > 1:
            local = self._partial
        else:
            local = self._stages.collect(turn.chunk, held, self._scratch("local", None, held))
        if not dst.nbytes:
            return
        partials = [
            local if island is self._island else self._land(turn, island, held)
            for island in self._cluster.islands
        ]
        # Hosts keep the islands' order, so that several owners get the same bits.
        if not self._build.on_host:
            partials.sort(key=lambda partial: partial is not local)
        self._stages.combine(dst, partials, self._stages.arithmetic.last_divisor)

    def _reduce_on_border(self, turn: _Turn, held: Layout, dst: Region) -> None:
        """One reduce-scatter over the border ranks adds up a partial from each of them.

        Each has a buffer with a cell for every border rank. Its own cell holds the local partial,
        the cells before it hold remote partials for those ranks, and the rest hold the identity.
        With more islands than border ranks, the sum goes round again as the local partial.
        """
        assert self._how is not None and self._stages.arithmetic is not None
        if self._rank not in held:
            self._stages.collect(turn.chunk, held, dst)
            return
        width, size = len(held), self._stages.slice_bytes
        cells = self._build.buffer(Space.SCRATCH, "border", width * size)
        place = self._island.border.index(self._rank)
        cell = [cells.part((place - shift) % width * size, size) for shift in range(width)]
        others = [island for island in self._cluster.islands if island is not self._island]
        if len(others) < width - 1 and not self._border_is_filled:
            self._build.add(Fill(cells, self._how))
            self._border_is_filled = True
        self._stages.collect(turn.chunk, held, cell[0].part(0, dst.nbytes))
        for first in range(0, len(others), width - 1):
            batch = others[first : first + width - 1]
            for shift, island in enumerate(batch, 1):
                landed = self._land(turn, island, rotate(held, shift))
                self._build.copy(cell[shift].part(0, landed.nbytes), landed)
            for stale in cell[len(batch) + 1 :] if first else ():
                self._build.add(Fill(stale, self._how))
            last = batch[-1] is others[-1]
            fits = last and dst.nbytes == size
            total = dst if fits else self._stages.slot(Space.SCRATCH, "total", size)
            self._build.add(Call(Primitive.REDUCE_SCATTER, total, cells, self._how, on_border=True))
            if not last:
                self._build.copy(cell[0], total)
        if dst.nbytes:
            divisor = self._stages.arithmetic.last_divisor
            self._stages.combine(dst, [total.part(0, dst.nbytes)], divisor)

    def _send(
        self, src: Region, held: Layout, targets: Sequence[Layout], tag: int, name: Hashable
    ) -> None:
        if not targets or not src.nbytes:
            return
        if not self._build.on_host:
            self._build.copy(staged := self._stages.slot(Space.STAGING, name, src.nbytes), src)
            src = staged
        for target in targets:
            for peer, part in shared(held[self._rank], src, target):
                self._build.add(Send(peer, tag, part))

    def _recv(
        self, dst: Region, held: Layout, source: Island, turn: _Turn, tag: int, name: str
    ) -> None:
        landing = dst
        if not self._build.on_host:
            landing = self._stages.slot(Space.STAGING, ("for", name, turn.slot), dst.nbytes)
        self._post(landing, held, self._held(source, turn.chunk), tag)
        self._build.copy(dst, landing)

    def _land(self, turn: _Turn, source: Island, layout: Layout) -> Region:
        """Receive an island's partial into host memory."""
        space = Space.SCRATCH if self._build.on_host else Space.STAGING
        name = ("landing", source, turn.slot)
        landing = self._stages.slot(space, name, layout[self._rank].nbytes)
        self._post(landing, layout, self._held(source, turn.chunk), turn.tag)
        return landing

    def _post(self, dst: Region, layout: Layout, senders: Layout, tag: int) -> None:
        for peer, part in shared(layout.get(self._rank, EMPTY), dst, senders):
            self._build.add(Recv(peer, tag, part))

    def _scratch(self, name: str, turn: _Turn | None, held: Layout) -> Region:
        """Room for this rank's slice. The engine works on a host's directly, so those rotate."""
        key = (name, turn.slot) if turn and self._build.on_host else "slice"
        return self._stages.slot(Space.SCRATCH, key, held.get(self._rank, EMPTY).nbytes)

    def _destination(self, name: str, turn: _Turn, held: Layout) -> Region:
        is_sink = self._island in self._islands(turn.chunk.sink)
        output = self._stages.destination(turn.chunk, held) if is_sink else None
        return output or self._scratch(name, turn, held)

    def _islands(self, end: End) -> Sequence[Island]:
        if end.ranks is None:
            return self._cluster.islands
        return (self._cluster.island_of[end.ranks[0]],)

    def _receivers(self, chunk: Chunk) -> list[Island]:
        """The islands that the owner sends the result to. A sole source has it already."""
        have = (*chunk.owners, *(self._islands(chunk.source) if chunk.source.ranks else ()))
        return [island for island in self._islands(chunk.sink) if island not in have]

    def _held(self, island: Island, chunk: Chunk) -> Layout:
        """How an island's border ranks hold a chunk. A small one stays with its only user."""
        holders = island.border
        if self._small:
            ends = (end.ranks for end in (chunk.source, chunk.sink) if end.ranks)
            users = (r for r in ends if len(r) == 1 and self._cluster.island_of[r[0]] is island)
            holders = next(users, holders[:1])
        return split(chunk.nbytes, holders, self._call.dtype.size)

    def _landing(self, owner: Island, source: Island, chunk: Chunk) -> Layout:
        """Where a source's partial lands: beside the local one, or on the next border ranks."""
        held = self._held(owner, chunk)
        if not self._uses_border_communicator(owner):
            return held
        place = self._cluster.islands.index(source)
        place -= place > self._cluster.islands.index(owner)
        return rotate(held, 1 + place % (len(held) - 1))

    def _uses_border_communicator(self, island: Island) -> bool:
        partnered = len(island.border) > 1 and len(self._cluster.islands) > 1 and not self._small
        able = not island.capabilities.on_host and self._how in island.capabilities.library
        return partnered and able
