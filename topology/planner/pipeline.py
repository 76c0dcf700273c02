"""The three-stage pipeline.

A chunk takes one hop of its route every `lag` rounds. Islands that have some of it contribute that,
with their children's partials, towards its owner. The owner finishes it, and the result goes back.
Every rank walks the same rounds in the same order, and waits only for what was sent in an earlier
round, so the schedule runs even on a device that does one thing at a time.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from hetccl.engine.schedule import (
    NOTHING,
    ConsistencyCheck,
    Exchange,
    Primitive,
    Recv,
    Region,
    Schedule,
    Send,
    Space,
    VendorCall,
)
from hetccl.topology.collective import Collective
from hetccl.topology.group_topology import GroupTopology, Island
from hetccl.topology.planner import chunks
from hetccl.topology.planner.arithmetic import Arithmetic
from hetccl.topology.planner.builder import Builder
from hetccl.topology.planner.chunks import Chunk, End, Round
from hetccl.topology.planner.compression import Coder, codec_for
from hetccl.topology.planner.layout import Layout, overlaps, split, split_by
from hetccl.topology.planner.routes import Route
from hetccl.topology.planner.stages import Stages
from hetccl.topology.planner.strategy import Strategy, adds_in_pairs
from hetccl.topology.planner.tuning import Tuning


class _ChunkTask(NamedTuple):
    """A chunk, with the route, buffers and tags that it uses."""

    chunk: Chunk
    route: Route
    slot: Hashable
    """The key of the chunk's buffers, which the chunk `depth` rounds later uses again."""
    tag: int
    """The tag of the chunk's partials. The tag of its result is one more."""


def plan_pipeline(
    topology: GroupTopology,
    call: Collective,
    rank: int,
    tuning: Tuning,
    strategy: Strategy,
    direct: bool,
) -> Schedule:
    rounds = chunks.cut(topology, call, strategy, tuning)
    return _Pipeline(topology, call, rank, strategy, rounds, direct).plan()


def carrying_rank(island: Island, user: int | None) -> int:
    """The rank that carries an island's traffic on the single-rank path.

    That is `user`, the island's only source or sink, unless there is none or some rail is down.
    """
    all_rails_up = len(island.slice_weights) == len(island.border)
    return user if user is not None and all_rails_up else island.fastest


class _Pipeline:
    """Builds one rank's schedule, by adding its island's phases of each chunk in round order."""

    def __init__(
        self,
        topology: GroupTopology,
        call: Collective,
        rank: int,
        strategy: Strategy,
        rounds: list[Round],
        direct: bool,
    ) -> None:
        self._topology = topology
        self._call = call
        self._rank = rank
        self._rounds = rounds
        self._island = topology.island_of[rank]
        self._how = None if call.op is None else Arithmetic(call, topology.size).how
        self._single_rank = strategy.single_rank
        self._height = strategy.routes.height
        self._lag, self._depth = strategy.lag, strategy.depth
        self._pair: tuple[int, ...] = ()
        """This rank and its neighbour, if the vendor's library adds their remote partials."""
        if adds_in_pairs(topology, call, strategy, self._island):
            self._pair = self._island.pair_of(rank)
        self._route = functools.cache(strategy.routes.route)
        codec = None if strategy.single_rank else codec_for(topology, call)
        unit = codec.block_bytes if codec else call.dtype.size
        self._split = functools.cache(lambda i, n: split_by(n, i.slice_weights, unit))
        by_size = {chunk.nbytes: chunk for batch in rounds for chunk in batch}
        largest = max(self._held(self._island, chunk).largest for chunk in by_size.values())
        self._build = Builder(self._island.capabilities.on_host, direct)
        self._stages = Stages(self._build, topology, call, rank, max(by_size), largest)
        self._coder = Coder(self._build, codec, rank, largest) if codec else None
        self._partial = NOTHING
        """The last partial that was sent. With several owners there is only one chunk."""

    def plan(self) -> Schedule:
        self._build.add(ConsistencyCheck())
        places = {island: place for place, island in enumerate(self._topology.islands)}
        phases = []
        for index, batch in enumerate(self._rounds):
            for chunk in batch:
                owner = chunk.owners[0]
                place = places[owner]
                source = self._island_of(chunk.source)
                sink = self._island_of(chunk.sink)
                route = self._route(owner, source, sink)
                tag = 2 * (index * len(places) + place)
                task = _ChunkTask(chunk, route, slot=(index % self._depth, place), tag=tag)
                for hops, phase in self._phases(task):
                    due_round = index + (self._height + hops) * self._lag
                    phases.append(((due_round, hops), phase, task))
        for _, phase, task in sorted(phases, key=itemgetter(0)):
            phase(task)
        if self._may_spread_garbage():
            self._build.add(ConsistencyCheck(1), after=self._build.host_writers())
        return self._build.finish()

    def _phases(self, task: _ChunkTask) -> Iterator[tuple[int, Callable[[_ChunkTask], None]]]:
        """This island's phases of a chunk, each with its time in hops after the owner finishes."""
        chunk = task.chunk
        route = task.route
        island = self._island
        if len(chunk.owners) > 1:
            yield -1, self._contribute_to_all
            yield 0, self._finish_on_every_owner
            return
        depth = route.depth[island]
        if island in route.up:
            yield -depth, self._contribute
        if not depth:
            yield 0, self._finish
        elif island in route.down or self._is_sink(chunk):
            yield depth, self._receive

    def _may_spread_garbage(self) -> bool:
        """Whether a rank that fails could pass on data that never arrived, as its stream runs on.

        That can happen where ranks share a library. Then none reports success until all have their
        data.
        """
        islands = self._topology.islands
        uses_library = any(len(i.ranks) > 1 and not i.capabilities.on_host for i in islands)
        return uses_library and (len(islands) > 1 or self._how is not None)

    def _contribute(self, task: _ChunkTask) -> None:
        held = self._held(self._island, task.chunk)
        name = ("partial", task.slot)
        dst = self._direct_slot(name, held) or self._scratch("partial", task, held)
        partial = self._accumulate(task, held, dst, divisor=1)
        parent = self._held(task.route.up[self._island], task.chunk)
        self._send(self._outgoing(partial, name), held, [parent], task.tag)

    def _finish(self, task: _ChunkTask) -> None:
        held = self._held(self._island, task.chunk)
        dst = None
        if task.route.broadcast_children(self._island):
            dst = self._direct_slot(("result", task.slot), held)
        dst = dst or self._destination("result", task, held)
        result = self._accumulate(task, held, dst, self._stages.last_divisor)
        outgoing = None
        if self._coder and task.route.broadcast_children(self._island):
            outgoing = self._coder.encode(("result", task.slot), result)
            self._coder.decode(result, outgoing)  # The owner must round as the others will.
        self._forward(task, held, result, outgoing)

    def _receive(self, task: _ChunkTask) -> None:
        held = self._held(self._island, task.chunk)
        parent, outgoing = task.route.down.get(self._island), None
        if parent and self._coder:
            dst = self._destination("arrival", task, held)
            outgoing = self._recv_encoded(dst, held, parent, task, task.tag + 1, "arrival")
        elif parent:
            staged = self._direct_slot(("for", "arrival", task.slot), held)
            dst = staged or self._destination("arrival", task, held)
            self._recv(dst, held, parent, task, task.tag + 1, "arrival")
        else:
            dst = self._stages.collect(task.chunk, held, self._destination("arrival", task, held))
        self._forward(task, held, dst, outgoing)

    def _contribute_to_all(self, task: _ChunkTask) -> None:
        chunk = task.chunk
        held = self._held(self._island, chunk)
        self._partial = self._stages.collect(chunk, held, self._scratch("partial", task, held))
        others = [self._held(owner, chunk) for owner in chunk.owners if owner is not self._island]
        self._send(self._outgoing(self._partial, "partial"), held, others, task.tag)

    def _finish_on_every_owner(self, task: _ChunkTask) -> None:
        held = self._held(self._island, task.chunk)
        dst = self._destination("result", task, held)
        self._combine_partials(
            task, dst, task.chunk.owners, self._partial, self._stages.last_divisor
        )
        self._stages.spread(task.chunk, held, dst)

    def _accumulate(self, task: _ChunkTask, held: Layout, dst: Region, divisor: float) -> Region:
        """Reduces this rank's slice over its island and its children.

        Returns `dst`, or the input.
        """
        children = task.route.reduce_children(self._island)
        if not children and (self._how is None or self._island in task.route.up):
            return self._stages.collect(task.chunk, held, dst)
        if self._how is None:
            self._recv(dst, held, children[0], task, task.tag, "partial")
        elif self._pair:
            self._reduce_in_pair(task, held, dst, divisor)
        else:
            local = self._stages.collect(task.chunk, held, self._scratch("local", None, held))
            self._combine_partials(task, dst, [self._island, *children], local, divisor)
        return dst

    def _forward(
        self, task: _ChunkTask, held: Layout, result: Region, encoded: Region | None
    ) -> None:
        """Sends the result to the island's children, and spreads it inside if it is a sink.

        A compressed result is encoded only once, so that all islands get the same bits.
        """
        children = [
            self._held(island, task.chunk) for island in task.route.broadcast_children(self._island)
        ]
        if children:
            outgoing = encoded or self._outgoing(result, ("result", task.slot))
            self._send(outgoing, held, children, task.tag + 1)
        if self._is_sink(task.chunk):
            self._stages.spread(task.chunk, held, result)

    def _combine_partials(
        self,
        task: _ChunkTask,
        dst: Region,
        islands: Sequence[Island],
        local: Region,
        divisor: float,
    ) -> None:
        """Receives remote partials on the rank and rail that hold the local one, and reduces."""
        if not dst.nbytes:
            return
        held = self._held(self._island, task.chunk)
        partials = [
            local if i is self._island else self._recv_partial(task, i, held) for i in islands
        ]
        # Hosts keep the islands' order, so that several owners get the same bits.
        if not self._build.on_host:
            partials.sort(key=lambda partial: partial is not local)
        self._stages.combine(dst, partials, divisor)

    def _reduce_in_pair(self, task: _ChunkTask, held: Layout, dst: Region, divisor: float) -> None:
        """Adds the remote partials to the local ones, with the vendor's reduce over two ranks.

        Each receives on its own rail, and passes that to the other. Both then have a cell for each
        of their two slices, one local and one remote, which a reduce-scatter adds up.
        """
        assert self._how is not None
        build, stages = self._build, self._stages
        place = self._pair.index(self._rank)
        neighbour = self._pair[1 - place]
        mine, theirs = held[self._rank].nbytes, held[neighbour].nbytes
        size = max(mine, theirs)
        if not size:
            stages.collect(task.chunk, held, dst)
            return

        def cells(turn: int) -> Region:
            both = build.buffer(Space.SCRATCH, ("cells", turn % 2), 2 * stages.slice_bytes)
            return both.part(0, 2 * size)

        total = cells(0).part(place * size, size)
        stages.collect(task.chunk, held, total.part(0, mine))
        children = task.route.reduce_children(self._island)
        for turn, child in enumerate(children):
            remote = stages.on_device(self._recv_partial(task, child, held))
            other_cell = cells(turn).part((1 - place) * size, theirs)
            sends = ((neighbour, remote),) if mine else ()
            recvs = ((neighbour, other_cell),) if theirs else ()
            build.add(Exchange(sends, recvs, on_border=True))
            # With a further child, the sum goes round again as the local partial.
            total = cells(turn + 1).part(place * size, size)
            if child is children[-1] and mine == size:
                total = dst
            build.add(
                VendorCall(Primitive.REDUCE_SCATTER, total, cells(turn), self._how, on_border=True)
            )
        if mine:
            stages.combine(dst, [total.part(0, mine)], divisor)

    def _outgoing(self, src: Region, name: Hashable) -> Region:
        """Puts this rank's slice where the engine can send it from, and returns that place."""
        if self._coder:
            return self._coder.encode(name, src)
        if self._build.on_host:
            return src
        staged = self._stages.slot(Space.STAGING, name, src.nbytes)
        self._build.copy(staged, src)
        return staged

    def _send(self, src: Region, held: Layout, targets: Sequence[Layout], tag: int) -> None:
        parts = self._coder.parts if self._coder else overlaps
        for target in targets if src.nbytes else ():
            for peer, part in parts(held[self._rank], src, target):
                self._build.add(Send(peer, tag, part))

    def _recv_encoded(
        self, dst: Region, held: Layout, source: Island, task: _ChunkTask, tag: int, name: Hashable
    ) -> Region:
        """Receives this rank's slice, and decodes it into `dst`. Returns it as it came."""
        assert self._coder is not None
        encoded = self._coder.buffer((name, task.slot), dst.nbytes)
        self._post_recvs(encoded, held, self._held(source, task.chunk), tag)
        self._coder.decode(dst, encoded)
        return encoded

    def _recv(
        self, dst: Region, held: Layout, source: Island, task: _ChunkTask, tag: int, name: str
    ) -> None:
        buffer = dst
        if not self._build.on_host:
            buffer = self._stages.slot(Space.STAGING, ("for", name, task.slot), dst.nbytes)
        self._post_recvs(buffer, held, self._held(source, task.chunk), tag)
        self._build.copy(dst, buffer)

    def _recv_partial(self, task: _ChunkTask, source: Island, layout: Layout) -> Region:
        """Receive an island's partial: into the staging, or on a host into scratch."""
        if self._coder:
            turn = task.route.reduce_children(self._island).index(source)
            plain = self._stages.slot(Space.SCRATCH, ("decoded", turn), layout[self._rank].nbytes)
            self._recv_encoded(plain, layout, source, task, task.tag, ("remote partial", source))
            return plain
        space = Space.SCRATCH if self._build.on_host else Space.STAGING
        name = ("remote partial", source, task.slot)
        buffer = self._stages.slot(space, name, layout[self._rank].nbytes)
        self._post_recvs(buffer, layout, self._held(source, task.chunk), task.tag)
        return buffer

    def _post_recvs(self, dst: Region, layout: Layout, senders: Layout, tag: int) -> None:
        parts = self._coder.parts if self._coder else overlaps
        for peer, part in parts(layout[self._rank], dst, senders):
            self._build.add(Recv(peer, tag, part))

    def _direct_slot(self, name: Hashable, held: Layout) -> Region | None:
        """The staging of that name, if the device can compute there. That saves a copy."""
        if not self._build.direct or self._coder:
            return None
        return self._stages.slot(Space.STAGING, name, held[self._rank].nbytes)

    def _scratch(self, name: str, task: _ChunkTask | None, held: Layout) -> Region:
        """Scratch for this rank's slice. A host rotates several, as the engine works on them."""
        key = (name, task.slot) if task and self._build.on_host else "slice"
        return self._stages.slot(Space.SCRATCH, key, held[self._rank].nbytes)

    def _destination(self, name: str, task: _ChunkTask, held: Layout) -> Region:
        output = self._stages.destination(task.chunk, held) if self._is_sink(task.chunk) else None
        return output or self._scratch(name, task, held)

    def _island_of(self, end: End) -> Island | None:
        """The one island that has this end of a chunk, or None if every rank has it."""
        return None if end.ranks is None else self._topology.island_of[end.ranks[0]]

    def _is_sink(self, chunk: Chunk) -> bool:
        return self._island_of(chunk.sink) in (None, self._island)

    def _held(self, island: Island, chunk: Chunk) -> Layout:
        """The layout of a chunk over an island's border ranks."""
        if not self._single_rank:
            return self._split(island, chunk.nbytes)
        ends = (end.ranks for end in (chunk.source, chunk.sink) if end.ranks)
        users = (ranks[0] for ranks in ends if len(ranks) == 1)
        user = next((rank for rank in users if self._topology.island_of[rank] is island), None)
        return split(chunk.nbytes, (carrying_rank(island, user),), self._call.dtype.size)
