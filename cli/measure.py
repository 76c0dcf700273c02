"""One rank of `hetccl bench`: times each case, and checks its result."""

import logging
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hetccl.cli import reference
from hetccl.cli.report import Member, Report, Row, Timing
from hetccl.cli.sweep import COLLECTIVES, TYPES, Case, Sweep
from hetccl.communicator import Communicator
from hetccl.engine.errors import UsageError

_POISON = 0x7B  # In no type is this a value that a result can have, but for 8-bit sums.
_GLOO_OPS = {"sum": "SUM", "prod": "PRODUCT", "max": "MAX", "min": "MIN", "avg": "AVG"}

Call = Callable[[], object]


def run_rank(sweep: Sweep, as_json: bool, store: Any, rank: int, size: int) -> int:
    """Returns how many elements were wrong, on all ranks together. Rank 0 prints the report."""
    torch.set_num_threads(1)
    if not os.environ.get("HETCCL_DEBUG"):
        logging.getLogger("hetccl").setLevel(logging.ERROR)  # The header announces emulation.
    with Communicator(store, rank, size, timeout=sweep.timeout) as comm:
        if sweep.peer:
            timeout, peers = timedelta(seconds=sweep.timeout), dist.PrefixStore("gloo", store)
            dist.init_process_group("gloo", None, timeout, size, rank, peers)
        bench = _Bench(comm, sweep)
        report = Report(sweep, bench.members(), as_json, silent=rank > 0)
        for collective in sweep.collectives:
            report.section(collective, map(bench.measure, sweep.cases(collective, size)))
        report.finish()
        if sweep.peer:
            dist.destroy_process_group()
        return report.wrong


class _Bench:
    def __init__(self, comm: Communicator, sweep: Sweep) -> None:
        self._comm, self._sweep, self._rank, self._size = comm, sweep, comm.rank, comm.size
        self._device = torch.device("cpu")
        if (device := comm._device) and not device.emulated:
            self._device = torch.device(device.vendor.device_type, device.index)
            getattr(torch, self._device.type).set_device(self._device)

    def members(self) -> list[Member]:
        group = self._comm._group
        members = []
        for rank, card in enumerate(group.cards):
            island = group.cluster.island_of[rank]
            place, faces_out = group.cluster.islands.index(island), len(group.cluster.islands) > 1
            border = faces_out and rank in island.border
            members.append(Member(rank, card.host, card.vendor, card.emulated, place, border))
        return members

    def measure(self, case: Case) -> Row:
        shape, dtype = COLLECTIVES[case.collective], getattr(torch, TYPES[case.type])
        blocks = self._size if shape.split_in or shape.split_out else 1
        count = case.nbytes // dtype.itemsize // blocks
        x, out = (
            self._allocate(count * (self._size if split else 1), dtype)
            for split in (shape.split_in, shape.split_out)
        )
        apart = self._run(case, count, x, out, self._hetccl(case, x, out))
        natural, together = (x, out), apart._replace(wrong=None)
        if shape.in_place:
            whole = x if shape.split_in else out
            part = whole[self._rank * count : (self._rank + 1) * count] if blocks > 1 else whole
            aliased = (whole, part) if shape.split_in else (part, whole)
            together = self._run(case, count, *aliased, self._hetccl(case, *aliased))
            natural = natural if blocks > 1 else aliased
        peer = self._run_gloo(case, count, *natural) if self._sweep.peer else None
        ours = together if natural[0] is natural[1] else apart
        ratio = peer and peer.microseconds / ours.microseconds
        return Row(case, count * blocks * dtype.itemsize, count, apart, together, peer, ratio)

    def _allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        try:
            return torch.empty(count, dtype=dtype, device=self._device)
        except RuntimeError as error:
            nbytes = count * dtype.itemsize
            raise UsageError(
                f"cannot allocate {nbytes} bytes on {self._device}; lower -e"
            ) from error

    def _run(self, case: Case, count: int, x: Tensor, out: Tensor, call: Call) -> Timing:
        """The time is the mean over the ranks, as in nccl-tests."""
        sweep, wrong = self._sweep, 0
        reference.fill_input(x, case, self._rank, self._size)
        for _ in range(sweep.warmups):
            call()
        self._comm.barrier()
        start = time.perf_counter()
        for _ in range(sweep.iterations):
            call()
        if self._device.type != "cpu":
            getattr(torch, self._device.type).synchronize()
        seconds = (time.perf_counter() - start) / sweep.iterations
        for _ in range(sweep.checks if count else 0):
            out.view(torch.uint8).fill_(_POISON)
            reference.fill_input(x, case, self._rank, self._size)
            call()
            wrong += reference.count_wrong(out, case, self._rank, self._size, count)
        mine, everyone = np.array([seconds, wrong]), np.empty((self._size, 2))
        self._comm.all_gather(everyone, mine)
        seconds, wrong = everyone.sum(axis=0)
        return Timing(1e6 * float(seconds) / self._size, int(wrong) if sweep.checks else None)

    def _hetccl(self, case: Case, x: Tensor, out: Tensor) -> Call:
        comm, op, root = self._comm, case.op or "", case.root or 0
        after, before = (self._rank + 1) % self._size, (self._rank - 1) % self._size

        def sendrecv() -> None:
            sent = comm.send(x, after, async_op=True)
            comm.recv(out, before)
            sent.wait()

        return {
            "all_reduce": lambda: comm.all_reduce(x, op, out=out),
            "reduce_scatter": lambda: comm.reduce_scatter(out, x, op),
            "all_gather": lambda: comm.all_gather(out, x),
            "broadcast": lambda: comm.broadcast(x, root, out=out),
            "reduce": lambda: comm.reduce(x, root, op, out=out),
            "gather": lambda: comm.gather(out, x, root),
            "scatter": lambda: comm.scatter(out, x, root),
            "all_to_all": lambda: comm.all_to_all(out, x),
            "sendrecv": sendrecv,
            "barrier": comm.barrier,
        }[case.collective]

    def _run_gloo(self, case: Case, count: int, x: Tensor, out: Tensor) -> Timing | None:
        if case.type in ("uint32", "uint64") or (case.op == "avg" and not x.is_floating_point()):
            return None
        if x.is_cpu or (x.is_cuda and case.collective in ("all_reduce", "broadcast", "reduce")):
            return self._run(case, count, x, out, self._gloo(case, x, out))
        # Gloo takes no device memory here, so the copies are part of its time.
        host_x = x.cpu()
        host_out = host_x if x is out else out.cpu()
        call = self._gloo(case, host_x, host_out)
        return self._run(
            case, count, x, out, lambda: (host_x.copy_(x), call(), out.copy_(host_out))
        )

    def _gloo(self, case: Case, x: Tensor, out: Tensor) -> Call:
        op, root = getattr(dist.ReduceOp, _GLOO_OPS[case.op or "sum"]), case.root or 0
        after, before = (self._rank + 1) % self._size, (self._rank - 1) % self._size
        xs, outs = (
            list(t.tensor_split(self._size)) if self._rank == root else None for t in (x, out)
        )
        # torch 2.13 renamed these two.
        all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

        def sendrecv() -> None:
            sent: Any = dist.isend(x, after)
            dist.recv(out, before)
            sent.wait()

        return {
            "all_reduce": lambda: dist.all_reduce(x, op),
            "reduce_scatter": lambda: reduce_scatter(out, x, op),
            "all_gather": lambda: all_gather(out, x),
            "broadcast": lambda: dist.broadcast(x, root),
            "reduce": lambda: dist.reduce(x, root, op),
            "gather": lambda: dist.gather(x, outs, root),
            "scatter": lambda: dist.scatter(out, xs, root),
            "all_to_all": lambda: dist.all_to_all_single(out, x),
            "sendrecv": sendrecv,
            "barrier": dist.barrier,
        }[case.collective]
