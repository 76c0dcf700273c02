"""The checker proves the planner's schedules on random topologies."""

from functools import cache
from unittest import mock

import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from topologies import collective, topology_of

from hetccl.engine import datatypes as dt
from hetccl.engine import pool
from hetccl.engine.compression import Compression
from hetccl.engine.datatypes import Op
from hetccl.engine.errors import UsageError
from hetccl.topology.collective import Collective, Kind
from hetccl.topology.group_topology import Cost, GroupTopology, Island, Uplink
from hetccl.topology.planner import layout, whole_block_costs
from hetccl.topology.planner.checker import check
from hetccl.topology.planner.planner import plan
from hetccl.topology.planner.strategy import candidates
from hetccl.topology.planner.tuning import Tuning
from hetccl.vendors import CAPABILITIES

REDUCTIONS = [
    *[(dt.FLOAT32, Op.SUM)] * 3,
    (dt.FLOAT32, Op.AVG),
    (dt.FLOAT16, Op.AVG),
    (dt.BFLOAT16, Op.PROD),
    (dt.FLOAT64, Op.AVG),
    (dt.INT16, Op.MAX),
    (dt.INT32, Op.AVG),
    (dt.UINT16, Op.AVG),
    (dt.UINT32, Op.AVG),
    (dt.INT16, Op.BXOR),
    (dt.BOOL, Op.SUM),
    (dt.COMPLEX64, Op.PROD),
]
tunings = st.builds(
    Tuning,
    small_bytes=st.sampled_from([0, 0, 16, 4096]),
    max_chunk_bytes=st.sampled_from([8, 24, 64, 4096]),
    min_segment_bytes=st.sampled_from([1, 16]),
)

# Making a strategy costs more than drawing from it, so these are made once.
vendors = st.sampled_from(sorted(CAPABILITIES))
paths = st.sampled_from(["", "a", "a", "b", "ax", "ay", "c"])
rates = st.sampled_from([1e9, 1e9, 7e8, 1e8])
reductions = st.sampled_from(REDUCTIONS)


@cache
def places(size):
    """Of the border ranks in an island."""
    return st.just(range(size)) | st.sets(st.integers(0, size - 1), min_size=1)


@cache
def factors(size):
    return st.just({}) | st.dictionaries(st.integers(0, size), st.sampled_from([0, 0, 0.1, 0.6]))


@cache
def few(least):
    return st.lists(st.integers(1, 6), min_size=1, max_size=5).filter(lambda s: sum(s) >= least)


@st.composite
def topologies(draw, least=1):
    # Ten islands are grouped.
    sizes = [1, 2, 1, 1, 1] * 2 if draw(st.integers(0, 9)) == 5 else draw(few(least))
    unplaced = draw(st.permutations(range(sum(sizes))))
    islands = []
    for size in sizes:
        ranks, unplaced = tuple(sorted(unplaced[:size])), unplaced[size:]
        border = tuple(ranks[place] for place in sorted(draw(places(size))))
        vendor, path, rate = draw(vendors), draw(paths), draw(rates)
        uplinks = tuple(Uplink(path[: n + 1], Cost(1e-3, 1e9)) for n in range(len(path)))
        islands.append(Island(vendor, CAPABILITIES[vendor], ranks, border, rate, (), uplinks))
    return GroupTopology(tuple(islands)).scaled(draw(factors(sum(sizes))))


def strategies(topology, call, tuning):
    """Any that the cost model could choose, ramped or not."""
    if call.kind in (Kind.ALL_TO_ALL, Kind.SEND_RECV) or not call.elements:
        return st.none()
    found = candidates(topology, call, tuning)
    pipelined = [s._replace(lag=lag) for s in found if not s.single_rank for lag in (1, 2)]
    return st.sampled_from([*found, *pipelined, *(s._replace(ramped=True) for s in pipelined)])


@st.composite
def calls(draw, kind, size, counts, whole=True):
    """One call for each rank. They differ only in what ranks may differ in."""
    dtype, op = draw(reductions)
    if kind is Kind.ALL_TO_ALL:
        row = st.tuples(*[counts] * size)
        sent = draw(st.tuples(*[row] * size))
        pairs = zip(sent, zip(*sent, strict=True), strict=True)
        return [Collective(kind, dtype, sent=out, received=back) for out, back in pairs]
    root, receiver, *_ = [*draw(st.permutations(range(size))), None]
    call = Collective(
        kind,
        dtype,
        0 if kind is Kind.BARRIER else draw(counts),
        op if "reduce" in kind else None,
        None if kind.startswith("all") or kind in (Kind.REDUCE_SCATTER, Kind.BARRIER) else root,
        receiver if kind is Kind.SEND_RECV else None,
    )
    step = {Kind.ALL_GATHER: 1, Kind.GATHER: 1, Kind.REDUCE_SCATTER: -1, Kind.SCATTER: -1}
    result = []
    for rank in range(size):
        has_both = kind is not Kind.SEND_RECV and call.root in (None, rank)
        in_place = has_both and draw(st.booleans())
        result.append(
            call._replace(alias=step.get(kind, 0) * rank * call.nbytes if in_place else None)
        )
    if kind is Kind.SEND_RECV and whole:
        return [call._replace(staged_whole=draw(st.booleans())) for call in result]
    return result


@pytest.mark.parametrize("kind", Kind)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(data=st.data(), tuning=tunings)
def test_schedules_are_right(kind, data, tuning):
    topology = data.draw(topologies(least=2 if kind is Kind.SEND_RECV else 1))
    whole = kind in (Kind.ALL_REDUCE, Kind.REDUCE, Kind.BROADCAST, Kind.SEND_RECV)
    asked = data.draw(calls(kind, topology.size, st.integers(0, 150 if whole else 14)))
    how = tuning, data.draw(st.none() | strategies(topology, asked[0], tuning))
    check(topology, asked, plan_each(data, topology, asked, *how))


def plan_each(data, topology, asked, tuning, strategy):
    """Each rank decides alone whether its staging is on its device."""
    direct = data.draw(st.sets(st.integers(0, topology.size - 1)) | st.just(range(topology.size)))
    return [
        plan(topology, call, rank, tuning, strategy, rank in direct)
        for rank, call in enumerate(asked)
    ]


@st.composite
def servers(draw):
    """Islands of consecutive ranks that each have a rail, in any order."""
    sizes = draw(st.lists(st.integers(2, 5), min_size=2, max_size=5))
    if draw(st.booleans()):
        sizes = sizes[:1] * len(sizes)
    makers = st.sampled_from(["nvidia", "amd", "ascend"])
    islands = topology_of(*[(draw(makers), size) for size in sizes]).islands
    return GroupTopology(tuple(draw(st.permutations(islands))))


def whole_block_strategies(topology, call, tuning):
    found = [each for each in candidates(topology, call, tuning) if each.whole_blocks]
    assume(found)
    return found


@pytest.mark.parametrize("kind", [Kind.REDUCE_SCATTER, Kind.ALL_GATHER])
@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(data=st.data(), topology=servers(), tuning=tunings, fits=st.booleans())
def test_schedules_on_whole_blocks_are_right(kind, data, topology, tuning, fits):
    asked = data.draw(calls(kind, topology.size, st.integers(1, 14)))
    strategy = whole_block_strategies(topology, asked[0], tuning)[0]
    with mock.patch.object(whole_block_costs, "fits_staging", return_value=fits):
        check(topology, asked, plan_each(data, topology, asked, tuning, strategy))


@pytest.mark.parametrize("kind", [Kind.REDUCE_SCATTER, Kind.ALL_GATHER])
@settings(max_examples=40, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(data=st.data(), topology=servers(), bits=st.integers(18, 24))
def test_the_largest_whole_blocks_fit_the_pool(kind, data, topology, bits):
    asked = data.draw(calls(kind, topology.size, st.integers(1 << bits, 2 << bits)))
    strategy = whole_block_strategies(topology, asked[0], Tuning())[0]
    for schedule in plan_each(data, topology, asked, Tuning(), strategy):
        assert schedule.scratch_bytes <= pool.WORKSPACES * pool.DEVICE_SCRATCH
        assert schedule.staging_bytes <= pool.STAGING


@pytest.mark.parametrize("kind", [kind for kind in Kind if kind is not Kind.BARRIER])
@settings(max_examples=15, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(data=st.data())
def test_the_largest_chunks_fit_the_pool(kind, data):
    topology = data.draw(topologies(least=2))
    whole = kind in (Kind.ALL_REDUCE, Kind.REDUCE, Kind.BROADCAST, Kind.SEND_RECV)
    counts = st.integers(1 << 24, 1 << 26).map(lambda n: n if whole else n // topology.size)
    asked = data.draw(calls(kind, topology.size, counts, whole=False))
    strategy = None
    if kind not in (Kind.ALL_TO_ALL, Kind.SEND_RECV):
        found = candidates(topology, asked[0], Tuning())
        routes = data.draw(st.sampled_from(found)).routes
        largest = [each for each in found if each.routes is routes and not each.whole_blocks]
        strategy = data.draw(st.sampled_from([largest[0], *(s for s in largest if s.lag == 1)]))
    for island in topology.islands[:5]:
        rank, direct = island.fastest, data.draw(st.booleans())
        schedule = plan(topology, asked[rank], rank, Tuning(), strategy, direct)
        scratch = pool.HOST_SCRATCH if island.capabilities.on_host else pool.DEVICE_SCRATCH
        assert schedule.scratch_bytes <= scratch
        staging = pool.TRANSFER_STAGING if kind is Kind.SEND_RECV else pool.STAGING
        assert schedule.staging_bytes <= staging


@pytest.mark.parametrize("op", [Op.SUM, Op.BXOR])
def test_a_remainder_does_not_overflow_the_pool_of_a_wide_island(op):
    topology = topology_of(("nvidia", 5000), ("amd", 5000))
    call = Collective(Kind.ALL_REDUCE, dt.INT32, 1000 * 5000 - 1, op)
    strategy = candidates(topology, call, Tuning())[0]
    assert plan(topology, call, 4999, Tuning(), strategy).scratch_bytes <= pool.DEVICE_SCRATCH


def test_a_plan_that_would_overrun_a_device_is_refused():
    topology, call = topology_of(("nvidia", 1), ("amd", 1)), collective(Kind.ALL_REDUCE, 1 << 26)
    strategy = candidates(topology, call, Tuning())[0]._replace(chunk_bytes=pool.STAGING)
    with pytest.raises(UsageError, match="more than rank 0's buffers"):
        plan(topology, call, 0, Tuning(), strategy)


@pytest.mark.parametrize("kind", [Kind.ALL_REDUCE, Kind.REDUCE_SCATTER])
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(data=st.data(), tuning=tunings)
def test_schedules_are_right_with_the_remainder_spread(kind, data, tuning):
    topology = data.draw(topologies())
    asked = data.draw(calls(kind, topology.size, st.integers(1, 14)))
    with mock.patch.object(layout, "_MAX_PADDING", 0):
        check(topology, asked, [plan(topology, c, rank, tuning) for rank, c in enumerate(asked)])


compressions = st.tuples(
    st.sampled_from([dt.FLOAT32, dt.FLOAT32, dt.FLOAT16, dt.BFLOAT16, dt.FLOAT64]),
    st.sampled_from([Op.SUM, Op.AVG]),
    st.sampled_from([Compression.INT8, Compression.INT8, Compression.BF16]),
)


def compressed_calls(data, kind, size, count):
    dtype, op, compress = data.draw(compressions)
    call = Collective(kind, dtype, count // (size if kind.has_blocks else 1), op, compress=compress)
    step = call.nbytes if kind.has_blocks else 0
    in_place = data.draw(st.sets(st.integers(0, size - 1)))
    return [call._replace(alias=-rank * step if rank in in_place else None) for rank in range(size)]


@pytest.mark.parametrize("kind", [Kind.ALL_REDUCE, Kind.REDUCE_SCATTER])
@settings(max_examples=30, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(data=st.data(), topology=topologies(least=2), count=st.integers(30, 2500))
def test_compressed_schedules_are_right(kind, data, topology, count):
    asked = compressed_calls(data, kind, topology.size, count)
    tuning = Tuning(0, data.draw(st.sampled_from([300, 1100, 4096])), min_segment_bytes=64)
    strategy = data.draw(strategies(topology, asked[0], tuning))
    check(topology, asked, plan_each(data, topology, asked, tuning, strategy))


@pytest.mark.parametrize("kind", [Kind.ALL_REDUCE, Kind.REDUCE_SCATTER])
@settings(max_examples=30, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(data=st.data(), topology=topologies(least=2), count=st.integers(1 << 24, 1 << 26))
def test_the_largest_compressed_chunks_fit_the_pool(kind, data, topology, count):
    asked = compressed_calls(data, kind, topology.size, count)
    found = [each for each in candidates(topology, asked[0], Tuning()) if not each.whole_blocks]
    strategy = data.draw(st.sampled_from([found[0], *(each for each in found if each.lag == 1)]))
    for island in topology.islands[:5]:
        rank, direct = island.fastest, data.draw(st.booleans())
        schedule = plan(topology, asked[rank], rank, Tuning(), strategy, direct)
        scratch = pool.HOST_SCRATCH if island.capabilities.on_host else pool.DEVICE_SCRATCH
        assert schedule.scratch_bytes <= scratch and schedule.staging_bytes <= pool.STAGING
