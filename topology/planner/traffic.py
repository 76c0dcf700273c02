"""What a collective's routes ask of each island and uplink, and the chunks that fit the pool."""

import functools
from collections import defaultdict
from collections.abc import Iterator

from hetccl.engine import pool
from hetccl.topology.collective import Collective, Kind
from hetccl.topology.group_topology import GroupTopology, Island, Uplink, crossed, latency
from hetccl.topology.planner.arithmetic import Arithmetic
from hetccl.topology.planner.compression import codec_for
from hetccl.topology.planner.routes import Route, Routes

HEADROOM = 0.95  # For the alignment of buffers, and for remainders.


class Traffic:
    """The load that a collective puts on each island and uplink, in fractions of the array."""

    def __init__(
        self, topology: GroupTopology, routes: Routes, kind: Kind, root_island: Island | None
    ) -> None:
        self.sent: dict[Island | Uplink, float] = defaultdict(float)
        self.received: dict[Island | Uplink, float] = defaultdict(float)
        self.net_partials_sent: dict[Island | Uplink, float] = defaultdict(float)
        """The partials that each link sends, minus those that it receives."""
        self.owned: dict[Island, float] = {}
        """The fraction that each owner finishes."""
        self.buffers: dict[Island, int] = defaultdict(int)
        """The number of buffers that each island's border ranks need for one round."""
        self.adds: dict[Island, int] = defaultdict(int)
        """The number of remote partials that each island takes in one round."""
        self.added: dict[Island, float] = defaultdict(float)
        """The fraction of the array that those come to."""
        self.slowest_hop = 0.0
        """The largest latency of one message."""
        self.longest_path = 0.0
        """The largest latency from a chunk's sources to its sinks."""
        for owner, fraction, route in _flows(topology, routes, kind, root_island):
            self.owned[owner] = fraction
            up = self._add(route.up, fraction, inwards=True)
            down = self._add(route.down, fraction, inwards=False)
            self.longest_path = max(self.longest_path, up + down)
            for island in (*route.up, *route.up.values(), *route.down, *set(route.down.values())):
                self.buffers[island] += 1
            for island in route.up.values():
                self.adds[island] += 1
                self.added[island] += fraction

    def _add(self, hops: dict[Island, Island], fraction: float, inwards: bool) -> float:
        """Adds the load of one direction of a route, and returns its longest latency."""
        away: dict[Island, float] = defaultdict(float)
        for outer, inner in hops.items():
            source, target = (outer, inner) if inwards else (inner, outer)
            leaves, enters = crossed(source, target)
            out: list[Island | Uplink] = [source, *leaves]
            into: list[Island | Uplink] = [target, *enters]
            for links, loads, sign in ((out, self.sent, 1), (into, self.received, -1)):
                for link in links:
                    loads[link] += fraction
                    if inwards:
                        self.net_partials_sent[link] += sign * fraction
            hop = latency(source, target)
            self.slowest_hop = max(self.slowest_hop, hop)
            away[outer] = away[inner] + hop
        return max(away.values(), default=0)


traffic_of = functools.lru_cache(256)(Traffic)


def root_island_of(topology: GroupTopology, call: Collective) -> Island | None:
    return None if call.root is None else topology.island_of[call.root]


def _flows(
    topology: GroupTopology, routes: Routes, kind: Kind, root_island: Island | None
) -> Iterator[tuple[Island, float, Route]]:
    """Yields each owner, the fraction of the array that it finishes, and its chunks' route."""
    if kind.has_blocks:
        owners = {island: len(island.ranks) for island in topology.islands}
    else:
        owners = routes.owners if root_island is None else routes.relays(root_island)
    total = sum(owners.values())
    for owner, weight in owners.items():
        source, sink = {
            Kind.REDUCE_SCATTER: (None, owner),
            Kind.ALL_GATHER: (owner, None),
            Kind.GATHER: (owner, root_island),
            Kind.SCATTER: (root_island, owner),
            Kind.BROADCAST: (root_island, None),
        }.get(kind, (None, root_island))
        yield owner, weight / total, routes.route(owner, source, sink)


def largest_chunk(
    topology: GroupTopology, call: Collective, traffic: Traffic, single_rank: bool, depth: int
) -> int:
    """The size of the largest chunk whose buffers fit every rank's pool.

    The counts of buffers here follow what `pipeline` and `stages` lay out.
    """
    arithmetic = None if call.op is None else Arithmetic(call, topology.size)
    codec = None if single_rank else codec_for(topology, call)
    sizes = []
    for island in topology.islands:
        width = 1 if single_rank else island.width
        in_flight = depth * max(1, traffic.buffers[island])
        if island.capabilities.on_host:
            # A broadcast's root also holds chunks that it never received.
            kept = len(traffic.owned) if call.kind is Kind.BROADCAST else 1
            slices: float = in_flight + depth * kept + 3
            if codec:  # Each has an encoded twin, and each remote partial is decoded apart.
                slices += in_flight * codec.ratio + len(topology.islands)
            sizes.append(pool.HOST_SCRATCH / (1 + slices / width))
            continue
        exchanged = 0
        if arithmetic is not None:
            if arithmetic.how not in island.capabilities.library:
                exchanged = len(island.ranks)  # A slice from each rank, to reduce without it.
            if not arithmetic.stays_on_device(island):
                in_flight += 2 + exchanged
        # Four cells for a pair's reduce, the local partial, the sum, and the operands of an add.
        slices = 4 + 2 + len(topology.islands) + exchanged
        if width < len(island.ranks):
            slices += 1
        if codec:
            slices += codec.ratio + codec.work_bytes(codec.block_bytes) / codec.block_bytes
        is_packed = call.kind.has_blocks or (arithmetic and arithmetic.first_divisor != 1)
        scratch = slices / width + (1 if is_packed else 0)
        sizes += [pool.DEVICE_SCRATCH / scratch, pool.STAGING * width / in_flight]
    return int(HEADROOM * min(sizes))
