"""One rank of `hetccl bench`: times each case, and checks its result."""

import itertools
import logging
import os
import time
from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hetccl.bootstrap.rendezvous import Store
from hetccl.cli.bench import reference
from hetccl.cli.bench.baselines import BoundCall, GlooBaseline, NativeBaseline
from hetccl.cli.bench.report import LinkReport, Measurement, RankInfo, Report, Row
from hetccl.cli.bench.sweep import COLLECTIVES, TYPES, Case, Sweep
from hetccl.cli.bench.trace import Tracer
from hetccl.cli.ranks import gatherer
from hetccl.communicator import Communicator, group_of
from hetccl.device import use_in_torch
from hetccl.engine.errors import UsageError
from hetccl.vendors import builds

_POISON = 0x7B
"""The byte that fills an output before a checked call. Only an 8-bit sum can equal it."""

_AVERAGES: list[Callable[[Any], Any]] = [itemgetter(0), np.mean, np.min, np.max]

Baseline = GlooBaseline | NativeBaseline


def run_rank(sweep: Sweep, as_json: bool, store: Any, rank: int, size: int) -> int:
    """Returns how many elements were wrong, on all ranks together. Rank 0 prints the report."""
    torch.set_num_threads(1)
    if not os.environ.get("HETCCL_DEBUG"):  # The header announces emulation.
        logging.getLogger("hetccl.emulation").setLevel(logging.ERROR)
    with Communicator(store, rank, size, timeout=sweep.timeout) as comm:
        gather = gatherer(store, "bench", rank, size, sweep.timeout)
        baseline: Baseline | None = None
        if sweep.baseline == "gloo":
            baseline = GlooBaseline(comm, store, sweep.timeout)
        elif sweep.baseline:
            baseline = NativeBaseline(comm, gather)
        bench = _Bench(comm, sweep, baseline)
        baseline_title = baseline.title if baseline else None
        report = Report(sweep, bench.rank_infos(), baseline_title, as_json, silent=rank > 0)
        for _ in range(sweep.cycles) if sweep.cycles else itertools.count():
            for collective in sweep.collectives:
                report.section(collective, map(bench.measure, sweep.cases(collective, size)))
        report.finish([link for links in gather("links", bench.links()) for link in links])
        if sweep.trace:
            bench.trace(sweep.trace, store)
        comm.barrier()  # Rank 0 may be serving the store.
        if baseline:
            baseline.close()
        return report.wrong


class _Arrays(NamedTuple):
    """The arguments of one case."""

    x: Tensor
    out: Tensor
    block_elements: int
    """The number of elements in one rank's block."""


class _Bench:
    """Runs the cases of a sweep on one rank. All ranks must call its methods together."""

    def __init__(self, comm: Communicator, sweep: Sweep, baseline: Baseline | None) -> None:
        self._comm = comm
        self._sweep = sweep
        self._baseline = baseline
        self._rank = comm.rank
        self._size = comm.size
        self._all_ranks = range(comm.size)
        self._islands = len(group_of(comm).topology.islands)
        self._device = use_in_torch(group_of(comm).device)

    def rank_infos(self) -> list[RankInfo]:
        group = group_of(self._comm)
        islands = group.topology.islands
        rank_infos = []
        for rank, info in enumerate(group.peer_infos):
            island = group.topology.island_of[rank]
            on_emulated_gpu = info.vendor != "cpu" and builds.runs_on_emulated_gpu()
            rank_info = RankInfo(
                rank=rank,
                host=info.host,
                vendor=info.vendor,
                emulated=info.emulated or on_emulated_gpu,
                island=islands.index(island),
                border=len(islands) > 1 and rank in island.border,
            )
            rank_infos.append(rank_info)
        return rank_infos

    def links(self) -> list[LinkReport]:
        """Describes this rank's links to other islands."""
        group = group_of(self._comm)
        return [
            {"rank": self._rank, "peer": peer, **link._asdict()}
            for peer, link in group.links.describe().items()
            if peer not in group.island.ranks
        ]

    def measure(self, case: Case) -> Row:
        row = self._measure_hetccl(case)
        baseline = self._measure_baseline(case)
        if baseline is None:
            return row
        ours = row.in_place if COLLECTIVES[case.collective].is_whole else row.out_of_place
        return row._replace(baseline=baseline, ratio=baseline.microseconds / ours.microseconds)

    def trace(self, path: Path, store: Store) -> None:
        """Writes a timeline of the last case of each collective."""
        tracer = Tracer(self._comm, store)
        for collective in self._sweep.collectives:
            cases = list(self._sweep.cases(collective, self._size))
            if not cases:
                continue
            case = cases[-1]
            arrays = self._make_arrays(case, self._all_ranks)
            reference.fill_input(arrays.x, case, self._rank, self._size)
            tracer.trace(collective, case.nbytes, self._bind(case, arrays, tracer.comm))
        titles = [
            f"rank {info.rank}: {info.vendor_label} on {info.host}" for info in self.rank_infos()
        ]
        tracer.write(path, titles)

    def _measure_hetccl(self, case: Case) -> Row:
        def measure(arrays: _Arrays) -> Measurement:
            call = self._bind(case, arrays, self._comm)
            return self._measure_call(case, arrays, call, self._all_ranks)

        arrays = self._make_arrays(case, self._all_ranks)
        out_of_place = measure(arrays)
        if COLLECTIVES[case.collective].in_place:
            in_place = measure(self._aliased(case, arrays))
        else:
            in_place = out_of_place._replace(wrong=None)
        nbytes = max(arrays.x.nbytes, arrays.out.nbytes)
        return Row(case, nbytes, arrays.block_elements, out_of_place, in_place)

    def _measure_baseline(self, case: Case) -> Measurement | None:
        case = case._replace(compress="none")
        if self._baseline is None or not self._baseline.supports(case):
            return None
        ranks = self._baseline.ranks
        arrays = self._make_arrays(case, ranks)
        if COLLECTIVES[case.collective].is_whole:
            arrays = arrays._replace(out=arrays.x)
        call = self._baseline.bind(case, arrays.x, arrays.out) if self._rank in ranks else None
        return self._measure_call(case, arrays, call, ranks)

    def _make_arrays(self, case: Case, ranks: Sequence[int]) -> _Arrays:
        shape = COLLECTIVES[case.collective]
        dtype = getattr(torch, TYPES[case.type])
        blocks_in = len(ranks) if shape.split_in else 1
        blocks_out = len(ranks) if shape.split_out else 1
        count = case.nbytes // dtype.itemsize // max(blocks_in, blocks_out)
        x = self._allocate(count * blocks_in, dtype)
        out = self._allocate(count * blocks_out, dtype)
        return _Arrays(x, out, count)

    def _aliased(self, case: Case, arrays: _Arrays) -> _Arrays:
        """Returns the in-place form, whose smaller array is this rank's block of the larger."""
        split_in = COLLECTIVES[case.collective].split_in
        count = arrays.block_elements
        whole = arrays.x if split_in else arrays.out
        block = whole[self._rank * count :][:count] if len(whole) > count else whole
        return _Arrays(whole, block, count) if split_in else _Arrays(block, whole, count)

    def _allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        try:
            return torch.empty(count, dtype=dtype, device=self._device)
        except RuntimeError as error:
            nbytes = count * dtype.itemsize
            raise UsageError(
                f"cannot allocate {nbytes} bytes on {self._device}; lower -e"
            ) from error

    def _measure_call(
        self, case: Case, arrays: _Arrays, call: BoundCall | None, ranks: Sequence[int]
    ) -> Measurement:
        """Combines the times of `ranks`, as nccl-tests does. The other ranks pass no `call`."""
        mine = np.zeros(2)
        by_rank = np.empty((self._size, 2))
        if call is None:
            self._comm.barrier()
        else:
            mine[:] = self._time_and_check(case, arrays, call, ranks.index(self._rank), len(ranks))
        self._comm.all_gather(by_rank, mine)
        seconds, wrong = by_rank[list(ranks)].T
        microseconds = 1e6 * float(_AVERAGES[self._sweep.average](seconds))
        return Measurement(microseconds, int(wrong.sum()) if self._sweep.checks else None)

    def _time_and_check(
        self, case: Case, arrays: _Arrays, call: BoundCall, rank: int, size: int
    ) -> tuple[float, int]:
        """Returns this rank's seconds a call, and how many of its elements were wrong."""
        sweep = self._sweep
        x, out, count = arrays
        reference.fill_input(x, case, rank, size)
        for _ in range(sweep.warmups):
            call()
        self._comm.barrier()
        start = time.perf_counter()
        for _ in range(sweep.iterations):
            call()
            if sweep.blocking:
                self._synchronize()
            if sweep.blocking in (1, 3) and size == self._size:
                self._comm.barrier()
        self._synchronize()
        seconds = (time.perf_counter() - start) / sweep.iterations
        if not count:
            return seconds, 0
        wrong = 0
        for _ in range(sweep.checks):
            out.view(torch.uint8).fill_(_POISON)
            reference.fill_input(x, case, rank, size)
            call()
            wrong += reference.count_wrong(out, case, rank, size, count, self._islands)
        return seconds, wrong

    def _synchronize(self) -> None:
        if self._device.type != "cpu":
            getattr(torch, self._device.type).synchronize()

    def _bind(self, case: Case, arrays: _Arrays, comm: Communicator) -> BoundCall:
        x, out, _ = arrays
        op = case.op or ""
        root = case.root or 0
        next_rank = (self._rank + 1) % self._size
        previous_rank = (self._rank - 1) % self._size

        def sendrecv() -> None:
            sent = comm.send(x, next_rank, async_op=True)
            comm.recv(out, previous_rank)
            sent.wait()

        return {
            "all_reduce": lambda: comm.all_reduce(x, op, out=out, compress=case.compress),
            "reduce_scatter": lambda: comm.reduce_scatter(out, x, op, compress=case.compress),
            "all_gather": lambda: comm.all_gather(out, x),
            "broadcast": lambda: comm.broadcast(x, root, out=out),
            "reduce": lambda: comm.reduce(x, root, op, out=out),
            "gather": lambda: comm.gather(out, x, root),
            "scatter": lambda: comm.scatter(out, x, root),
            "all_to_all": lambda: comm.all_to_all(out, x),
            "sendrecv": sendrecv,
            "barrier": comm.barrier,
        }[case.collective]
