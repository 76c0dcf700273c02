"""The cost model: of the ways to run a collective, it picks the one that should take least."""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

from hetccl.engine import datatypes as dt
from hetccl.topology.collective import Collective, Kind
from hetccl.topology.group_topology import Cost, GroupTopology, Island, Uplink
from hetccl.topology.planner import whole_block_costs
from hetccl.topology.planner.arithmetic import Arithmetic, computes_in_staging
from hetccl.topology.planner.compression import codec_for
from hetccl.topology.planner.routes import MAX_PARTS, Routes, algorithms
from hetccl.topology.planner.traffic import Traffic, largest_chunk, root_island_of, traffic_of
from hetccl.topology.planner.tuning import DEPTH, EAGER_BYTES, LAG, MAX_SEGMENTS, RAMP, Tuning

_TIE = 1.01  # Within this of the best, fewer chunks win, since each costs the host some calls.
_CLEARLY_FASTER = 1.05
"""The array library takes the adding from the vendor's reduce only if that gains this much.

The same goes for whole blocks, which lose the most if the fabric is slower than is assumed.
"""
_EXPOSED = 0.1
"""The fraction of each round's fixed cost, and of one round's transfer, that is not overlapped."""
_CONVERT_PASSES = 10
_MIN_CHUNK = 64 << 10
_SOCKET = Cost(12e-6, 25e9 / 8)
"""A core's time for each message on a socket, with its control frames, and its rate each way."""


class Strategy(NamedTuple):
    """One way to run a pipelined collective."""

    routes: Routes
    chunk_bytes: int
    """The most bytes in one chunk."""
    single_rank: bool = False
    """Whether one rank of each island carries everything in one round, for the least latency."""
    ramped: bool = False
    """Whether the first and last chunks are smaller, which shortens filling and draining."""
    lag: int = LAG
    """The rounds from sending a chunk to using it. Fewer leave the pool room for larger chunks."""
    elementwise: bool = False
    """Whether the array library adds remote partials even where the vendor's reduce could."""
    whole_blocks: bool = False
    """Whether `whole_blocks` runs it, and not the pipeline. Only the wire then has chunks."""

    @property
    def depth(self) -> int:
        """The number of buffers of each kind."""
        return self.lag + 1


def adds_in_pairs(
    topology: GroupTopology, call: Collective, strategy: Strategy, island: Island
) -> bool:
    """Whether the island adds remote partials with the vendor's reduce, over pairs of ranks.

    It does not if their slices are unequal, since the smaller would have to be padded.
    """
    if call.op is None or strategy.single_rank or len(topology.islands) == 1:
        return False
    arithmetic = Arithmetic(call, topology.size)
    if island.capabilities.on_host or arithmetic.how not in island.capabilities.library:
        return False
    if strategy.elementwise and arithmetic.stays_on_device(island):
        return False
    return len(island.border) > 1 and island.is_even


def crosses_once(topology: GroupTopology, call: Collective, strategy: Strategy) -> bool:
    """Whether every island finishes the whole all-reduce, as they cannot round differently."""
    if call.kind is not Kind.ALL_REDUCE or not strategy.single_rank or strategy.routes.height > 1:
        return False
    is_exact = call.dtype not in dt.FLOATS + dt.COMPLEX
    return is_exact or all(island.capabilities.on_host for island in topology.islands)


def choose(topology: GroupTopology, call: Collective, tuning: Tuning) -> Strategy:
    """Returns the strategy that should take the least time."""
    found = []
    if total_bytes(topology, call) <= tuning.small_bytes:
        found = list(_single_rank_candidates(topology, call, tuning))
    if not found:
        found = candidates(topology, call, tuning)
    if len(found) == 1 or len(topology.islands) == 1:
        return found[0]
    costs = []
    for strategy in found:
        handicap = _CLEARLY_FASTER if strategy.elementwise or strategy.whole_blocks else 1
        costs.append((handicap * estimate(topology, call, strategy), strategy))
    good = _TIE * min(seconds for seconds, _ in costs)
    return next(strategy for seconds, strategy in costs if seconds <= good)


def candidates(topology: GroupTopology, call: Collective, tuning: Tuning) -> list[Strategy]:
    """The strategies to compare, in the order of preference among those that take equally long."""
    found: list[Strategy] = []
    for routes in algorithms(topology):
        found += _pipeline_candidates(topology, call, tuning, routes)
    if any(adds_in_pairs(topology, call, found[0], island) for island in topology.islands):
        found += [strategy._replace(elementwise=True) for strategy in found]
    if codec_for(topology, call):  # Only the pipeline compresses.
        return found
    found += _whole_block_candidates(topology, call, tuning)
    return [*found, *_single_rank_candidates(topology, call, tuning)]


def _pipeline_candidates(
    topology: GroupTopology, call: Collective, tuning: Tuning, routes: Routes
) -> Iterator[Strategy]:
    traffic = _traffic(topology, call, routes)
    most_owned = int(total_bytes(topology, call) * max(traffic.owned.values()))

    def largest(lag: int) -> int:
        fits = largest_chunk(topology, call, traffic, single_rank=False, depth=lag + 1)
        return min(fits, tuning.max_chunk_bytes)

    shapes = [(size, LAG) for size in _halvings(largest(LAG), most_owned)]
    if most_owned > largest(LAG):
        shapes.append((largest(1), 1))
    for size, lag in shapes:
        yield Strategy(routes, size, lag=lag)
        if most_owned >= 2 * size:
            yield Strategy(routes, size, ramped=True, lag=lag)


def _whole_block_candidates(
    topology: GroupTopology, call: Collective, tuning: Tuning
) -> Iterator[Strategy]:
    if not whole_block_costs.can_run(topology, call):
        return
    flat = next(routes for routes in algorithms(topology) if not routes.by_domain)
    largest = min(whole_block_costs.largest_chunk(topology), tuning.max_chunk_bytes)
    most_owned = whole_block_costs.largest_island_bytes(topology, call)
    for size in _halvings(largest, most_owned):
        yield Strategy(flat, size, elementwise=call.op is not None, whole_blocks=True)


def _halvings(largest: int, most_owned: int) -> Iterator[int]:
    """The sizes of chunk to try, given the most bytes that one island finishes."""
    yield largest
    size = min(largest, most_owned + _MIN_CHUNK) // 2
    while size >= _MIN_CHUNK:
        yield size
        size //= 2


def total_bytes(topology: GroupTopology, call: Collective) -> int:
    return call.nbytes * (topology.size if call.kind.has_blocks else 1)


def estimate(topology: GroupTopology, call: Collective, strategy: Strategy) -> float:
    """Estimates a strategy's time in seconds.

    That is the time of the slowest stage for the whole array, plus that of the other stages for the
    first and last chunk. It only has to rank the candidates, and must take microseconds for each.
    Predictions come from `predict.simulation`.
    """
    if strategy.whole_blocks:
        return whole_block_costs.estimate(topology, call, strategy.chunk_bytes)
    traffic = _traffic(topology, call, strategy.routes)
    total = total_bytes(topology, call)
    most_owned = total * (1 if strategy.single_rank else max(traffic.owned.values()))
    full_rounds = max(1, math.ceil(most_owned / strategy.chunk_bytes))
    width = 1 if strategy.single_rank else max(island.width for island in topology.islands)
    codec = None if strategy.single_rank else codec_for(topology, call)
    ratio = codec.ratio if codec else 1
    eager = ratio * most_owned / full_rounds / width <= EAGER_BYTES
    wire = ratio * total * _seconds_per_byte(strategy, traffic.sent, traffic.received, eager=eager)
    path_latency = traffic.longest_path
    load = 1.0  # What an owner moves, over what it would if the islands took turns.
    if crosses_once(topology, call, strategy):
        load, path_latency = len(topology.islands) / 2, traffic.slowest_hop
    elif strategy.single_rank and call.kind is Kind.ALL_REDUCE:
        load = min(len(topology.islands), MAX_PARTS)  # One owner, who receives and then sends.
    wire *= load
    rounds = full_rounds
    end_fraction = 1 / full_rounds  # The fraction of the array in the first round, or in the last.
    if strategy.ramped:
        rounds += 2 * (len(RAMP) - 1)
        end_fraction *= RAMP[0] / RAMP[-1]
    # At most `depth` rounds are under way. A large message's buffer is free after a round trip.
    trips = 1 if eager else 2
    window = ((rounds - 1) * trips * traffic.slowest_hop + wire) / strategy.depth
    seconds = 0.0
    for island in topology.islands:
        per_round, moving, own = _stream_seconds(topology, island, call, strategy, rounds)
        if codec:
            per_round += traffic.buffers[island] * island.convert_seconds(0, _CONVERT_PASSES)
        stream = per_round * rounds + moving
        # The vendor's calls on an island's own chunks run while its other chunks cross.
        exposed = 1 - own / stream if stream else 1
        delay = _ramp_delay(moving, wire) if strategy.ramped else moving
        fill = exposed * (per_round + delay / full_rounds)
        fill += _EXPOSED * (per_round * (rounds - 1) + wire / full_rounds)
        # While one round crosses, a busy stream has the others to work on.
        crossing = exposed * stream / rounds + wire * end_fraction + path_latency
        core = _socket_seconds(island, traffic, ratio * load * total / width, rounds)
        if island.capabilities.on_host:  # One thread works the sockets and does all the rest.
            core += stream
        seconds = max(seconds, max(wire, window) + fill + path_latency, stream, crossing, core)
    return seconds + ratio * total * end_fraction * _stall_per_byte(call, strategy, traffic)


def _socket_seconds(island: Island, traffic: Traffic, slice_bytes: float, rounds: int) -> float:
    """The seconds that a border rank's core spends on sockets, given its part of the array."""
    if not island.over_tcp:
        return 0
    crossings = max(traffic.sent.get(island, 0), traffic.received.get(island, 0))
    messages = rounds * traffic.buffers[island]
    return messages * _SOCKET.latency + crossings * slice_bytes / _SOCKET.rate


def _stall_per_byte(call: Collective, strategy: Strategy, traffic: Traffic) -> float:
    """The seconds that the busiest link waits for other hops, for each byte of the first round."""
    relays = strategy.routes.height - 1.0
    if call.root is not None and not call.kind.has_blocks:
        relays += 1 - 1 / len(traffic.owned)
    both = (traffic.sent, traffic.received)
    nics = max(
        (n / link.rate for way in both for link, n in way.items() if isinstance(link, Island)),
        default=0,
    )
    # A link that carries partials one way and results the other waits for one chunk's turn.
    turns = 0.0
    if call.kind is Kind.ALL_REDUCE and not strategy.single_rank:
        turns = max(traffic.owned.values())
    return relays * nics + turns * _seconds_per_byte(strategy, traffic.net_partials_sent)


def _seconds_per_byte(
    strategy: Strategy, *loads: Mapping[Island | Uplink, float], eager: bool = False
) -> float:
    """The seconds that the busiest link takes for each byte of the array."""

    def rate(link: Island | Uplink) -> float:
        if isinstance(link, Uplink):
            return link.cost.rate
        striped = link.rates[link.fastest] if strategy.single_rank else link.rate
        return striped * (link.unstriped if eager else 1)

    return max((abs(n) / rate(link) for way in loads for link, n in way.items()), default=0)


def _ramp_delay(inside: float, wire: float) -> float:
    """The seconds that the wire idles at both ends of a ramp, given each stage's time a round."""
    sums = [0, *accumulate(RAMP)]
    return min(inside, max(inside * b - 2 * wire * a for a, b in pairwise(sums)) / RAMP[-1])


def _stream_seconds(
    topology: GroupTopology, island: Island, call: Collective, strategy: Strategy, rounds: int
) -> tuple[float, float, float]:
    """The seconds that an island's stream spends on each round, and on all the bytes.

    The third figure is the part of the whole that is the vendor's calls on the island's own chunks.
    """
    traffic = _traffic(topology, call, strategy.routes)
    total = total_bytes(topology, call)
    ranks = len(island.ranks)
    bus = island.costs.bus
    width = 1 if strategy.single_rank else island.width
    per_round = moving = 0.0
    if ranks > 1:
        passes = 2 if call.kind is Kind.ALL_REDUCE else 1
        chunks = 1 if strategy.single_rank and not call.kind.has_blocks else len(traffic.owned)
        call_latency = island.call_seconds(0, ranks)
        per_round += passes * chunks * call_latency
        moving += passes * (island.call_seconds(total, ranks) - call_latency)
    own = 0.0
    if call.root is None and (call.kind.has_blocks or not strategy.single_rank):
        own = (per_round * rounds + moving) * traffic.owned.get(island, 0)
    most_ranks = max(len(each.ranks) for each in topology.islands)
    if call.kind.has_blocks and strategy.chunk_bytes < most_ranks * call.nbytes:  # It is packed.
        per_round += len(traffic.owned) * min(most_ranks, MAX_SEGMENTS) * bus.latency
        moving += total / bus.rate

    if not island.capabilities.on_host:
        messages = traffic.buffers[island]
        per_round += messages * bus.latency  # Each has a flag.
        if not (island.direct and ranks > 1 and computes_in_staging(topology, call, island)):
            staged = traffic.sent.get(island, 0) + traffic.received.get(island, 0)
            per_round += messages * bus.latency
            moving += total * staged / width / bus.rate

    if call.op is not None:
        added = total * traffic.added[island] / width
        if crosses_once(topology, call, strategy):
            added *= len(topology.islands)
        if adds_in_pairs(topology, call, strategy, island):  # An exchange and a reduce-scatter.
            per_round += 2 * traffic.adds[island] * island.pair_seconds(0)
            moving += 2 * (island.pair_seconds(added) - island.pair_seconds(0))
        else:
            per_round += traffic.adds[island] * bus.latency
            moving += island.add_seconds(added) - bus.latency
    return per_round, moving, own


def _single_rank_candidates(
    topology: GroupTopology, call: Collective, tuning: Tuning
) -> Iterator[Strategy]:
    total = total_bytes(topology, call)
    for routes in algorithms(topology):
        traffic = _traffic(topology, call, routes)
        fits = largest_chunk(topology, call, traffic, single_rank=True, depth=DEPTH)
        if not routes.by_rate and total <= min(fits, tuning.max_chunk_bytes):
            yield Strategy(routes, total, single_rank=True)


def _traffic(topology: GroupTopology, call: Collective, routes: Routes) -> Traffic:
    return traffic_of(topology, routes, call.kind, root_island_of(topology, call))
