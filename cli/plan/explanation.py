"""Says in words how a simulated collective runs, what limits it, and what would help."""

from collections.abc import Iterator

from hetccl.cli.display import byte_size
from hetccl.topology.collective import Kind
from hetccl.topology.group_topology import GroupTopology, Island, Uplink
from hetccl.topology.planner.strategy import Strategy, total_bytes
from hetccl.topology.planner.tuning import EAGER_BYTES
from hetccl.topology.predict.prediction import Prediction
from hetccl.topology.predict.simulation import RECEIVE, SEND


def name(topology: GroupTopology, where: Island | Uplink) -> str:
    if isinstance(where, Uplink):
        return f"uplink of {where.domain}"
    return f"island {topology.islands.index(where)}, {where.vendor}"


def caveats(case: Prediction) -> Iterator[str]:
    if case.folded:
        yield "Only one border rank for each island was simulated."
    if case.scale > 1:
        part = byte_size(total_bytes(case.topology, case.call) / case.scale)
        yield f"The first {part} were simulated, and scaled up."
    if any(island.domains > 1 for island in case.topology.islands):
        yield "The NICs also carry each vendor's own traffic between its hosts."


def algorithm(case: Prediction) -> str:
    strategy = case.strategy
    if strategy is None:
        is_one_island = len(case.topology.islands) == 1
        return "the vendor's own call" if is_one_island else "each rank sends to every other"
    routes = strategy.routes
    words = ["each island sends straight to the others"]
    if routes.height > 1:
        grouping = ", grouped by their uplinks" if routes.by_domain else ""
        words = [f"data passes through {routes.height} levels of islands{grouping}"]
    if strategy.single_rank:
        return f"{words[0]}; one rank in each island carries everything"
    if strategy.whole_blocks:
        words.append("one vendor call for each island's blocks")
    if case.call.kind is Kind.ALL_REDUCE:
        words.append(_division(case.topology, strategy))
    if case.call.compress:
        words.append(f"compressed to {case.call.compress} at the border")
    chunk = min(strategy.chunk_bytes, total_bytes(case.topology, case.call))
    ramp = ", smaller at the start and end" if strategy.ramped else ""
    words.append(f"chunks of up to {byte_size(chunk)}{ramp}")
    return "; ".join(words)


def _division(topology: GroupTopology, strategy: Strategy) -> str:
    weights = [strategy.routes.owners.get(island, 0) for island in topology.islands]
    if len(set(weights)) == 1:
        part = "half" if len(weights) == 2 else f"1/{len(weights)}"
        return f"each island reduces {part} of the array"
    parts = [f"{weight / sum(weights):.0%}" for weight in weights]
    return f"in order, the islands reduce {', '.join(parts)} of the array"


def bottleneck(case: Prediction) -> str:
    if case.bottleneck is None:
        return "none"
    where, direction, seconds = case.bottleneck
    links = "its NICs are" if isinstance(where, Island) else "it is"
    activities = {SEND: f"{links} sending", RECEIVE: f"{links} receiving"}
    what = activities.get(direction, "its devices are reducing or copying")
    text = f"{name(case.topology, where)}: {what} for {seconds / case.seconds:.0%} of the time"
    return f"latency. The busiest is {text}" if _is_latency_bound(case) else text


def remedy(case: Prediction) -> str:
    if case.bottleneck is None:
        return "nothing"
    if _is_latency_bound(case) or total_bytes(case.topology, case.call) <= EAGER_BYTES:
        return "fewer and larger calls, such as with a larger bucket_cap_mb"
    where, direction, _ = case.bottleneck
    if isinstance(where, Island) and not direction:
        nics = ", or faster NICs between its hosts" if where.domains > 1 else ""
        return f"a faster fabric inside that island{nics}"
    faster = (
        "a faster uplink" if isinstance(where, Uplink) else "more or faster NICs in that island"
    )
    if case.call.compress or case.call.kind not in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER):
        return faster
    return f"{faster}, or sending less: try --compress int8, or `hetccl advise`"


def _is_latency_bound(case: Prediction) -> bool:
    return case.bottleneck is not None and 2 * case.bottleneck.seconds <= case.seconds
