"""Averages the replicas' gradients: bucket by bucket during backward, and for good at its end.

Each `grad` stays this rank's own until the result stands. So when a member is lost, the others fill
the buckets again, and finish the same step without it.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hetccl.core.work import Work
from hetccl.elastic.data_plane import DataPlane
from hetccl.elastic.protocol.records import MemberInfo
from hetccl.elastic.protocol.tasks import Request
from hetccl.elastic.session import Call
from hetccl.engine.errors import HetcclError
from hetccl.replication.buckets import Bucket, make_buckets
from hetccl.replication.members import Members

_HALF_SLACK = 4  # How far the total weight may be from the expected one, before float16 suffers.


class Report(NamedTuple):
    """What each member tells the others at the end of backward."""

    weight: float
    details: Any
    """The caller's own."""
    has_begun: bool
    """Whether it has started on the buckets, which all members must then finish."""
    is_stale: bool
    """Whether a gradient changed after its bucket had gone."""
    unused: list[int]
    order: list[int]
    """That in which its gradients came, as long as the job has yet to settle on one."""


Reports = dict[MemberInfo, Report]


class BucketOrder:
    """The order of the parameters in the buckets, which is part of the job's state."""

    def __init__(self) -> None:
        self.indices: list[int] = []

    def state_dict(self) -> list[int]:
        return self.indices

    def load_state_dict(self, indices: list[int]) -> None:
        self.indices = indices


class _Buckets:
    """The gradients' buckets in one view, and how far this step has got with them."""

    def __init__(self, plane: DataPlane, order: list[int], buckets: list[Bucket]) -> None:
        self.plane, self.order, self.buckets = plane, order, buckets
        self.bucket_of = {i: n for n, bucket in enumerate(buckets) for i in bucket.indices}
        self.expected_weight = float(len(plane.view.members))
        """Gradients are divided by this before they are summed, so that the sum stays in range."""
        self.reset()

    def reset(self) -> None:
        self.started = 0
        self.works: list[Work] = []
        self.is_stale = False


class _Gradients(Sequence[Tensor | None]):
    """The parameters' gradients, as they are at the moment of asking."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = parameters

    def __len__(self) -> int:
        return len(self._parameters)

    def __getitem__(self, index: Any) -> Any:
        return self._parameters[index].grad


class Reducer:
    """The result is the sum of `scale * grad` over the replicas, divided by the total weight."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        members: Members,
        order: BucketOrder,
        bucket_bytes: int,
        compress: str | None = None,
    ) -> None:
        self.scale = 1.0
        """It must be the same on a replica's shards, and set before the first gradient comes."""
        self._parameters, self._gradients = parameters, _Gradients(parameters)
        self._members, self._order, self._bucket_bytes = members, order, bucket_bytes
        self._compress = compress
        self._buckets: _Buckets | None = None
        self._is_early = False
        self._arrivals: dict[int, int] = {}
        """How often each gradient has come in this pass, in the order of their last coming."""
        self._usual_arrivals: dict[int, int] = {}
        self._streams: set[torch.Stream] = set()

    def on_gradient(self, index: int, may_start: bool = True) -> None:
        """Call it from the last backward pass of a step. It starts the buckets that are full."""
        if not self._arrivals and may_start and (plane := self._members.begin_early_work()):
            self._buckets_on(plane)
            self._is_early = True
        self._arrivals[index] = self._arrivals.pop(index, 0) + 1
        buckets = self._buckets
        if not self._is_early or buckets is None:
            return
        if buckets.bucket_of[index] < buckets.started:
            buckets.is_stale = True
        stream = self._current_stream()
        if stream is not None:
            self._streams.add(stream)
        ready = buckets.started
        while ready < len(buckets.buckets) and self._is_full(buckets.buckets[ready]):
            ready += 1
        if ready > buckets.started:
            for other in self._streams - {stream}:
                stream.wait_stream(other)  # type: ignore[union-attr]
            self._start_early(buckets, ready)

    def reduce(
        self,
        signature: str,
        weight: float,
        details: Any,
        request: Request,
        *,
        may_drain: bool,
        is_final: Callable[[Reports], bool] = lambda reports: True,
        also: Callable[[DataPlane], None] = lambda plane: None,
    ) -> Reports:
        """Exchanges reports and then, if they are final, sets each `grad` to the agreed mean.

        `also` runs in the same call, after the gradients.
        """
        body = functools.partial(self._run, weight, details, is_final, also)
        try:
            if self._is_early and self._buckets:
                self._start_early(self._buckets, len(self._buckets.buckets))
            outcome, _ = self._members.run(
                Call(signature, body, request, may_drain, self._start_all)
            )
        finally:
            self._usual_arrivals = self._arrivals or self._usual_arrivals
            self._arrivals, self._is_early = {}, False
            self._streams.clear()
        reports: Reports = outcome[0]
        if buckets := outcome[1]:
            self._store(buckets, reports)
        return reports

    def release(self) -> None:
        """Frees the buckets until the next pass. None may have been started."""
        self._buckets = None

    def _run(
        self,
        weight: float,
        details: Any,
        is_final: Callable[[Reports], bool],
        also: Callable[[DataPlane], None],
        plane: DataPlane,
    ) -> tuple[Reports, _Buckets | None]:
        buckets = self._buckets_on(plane)
        unused = [index for index, p in enumerate(self._parameters) if p.grad is None]
        order = [] if self._order.indices else list(self._arrivals)
        own = Report(weight, details, bool(buckets.started), buckets.is_stale, unused, order)
        rows = plane.control.all_gather_json(own)
        reports = {info: Report(*row) for info, row in zip(plane.view.members, rows, strict=True)}
        is_wanted = is_final(reports)
        if is_wanted or any(report.has_begun for report in reports.values()):
            self._finish(buckets)
        if not is_wanted:
            return reports, None
        total = _total_weight(reports) or buckets.expected_weight
        if any(report.is_stale for report in reports.values()) or self._strains_half(
            buckets, total
        ):
            buckets.expected_weight = total
            self._finish(buckets)
        also(plane)
        return reports, buckets

    def _store(self, buckets: _Buckets, reports: Reports) -> None:
        unused = set.intersection(*(set(report.unused) for report in reports.values()))
        for index, parameter in enumerate(self._parameters):
            if index not in unused and (parameter.grad is None or parameter.grad.is_sparse):
                parameter.grad = torch.empty_like(parameter)
        total = _total_weight(reports) or buckets.expected_weight
        for bucket in buckets.buckets:
            bucket.copy_out(self._gradients, buckets.expected_weight / total)
        buckets.expected_weight = total
        if order := next((report.order for report in reports.values() if report.order), None):
            self._order.indices = list(dict.fromkeys([*order, *self._default_order()]))

    def _buckets_on(self, plane: DataPlane) -> _Buckets:
        """A failed view's collectives may still be writing to its buckets, so it keeps those."""
        order = self._order.indices
        old = self._buckets
        if old and old.plane is plane and old.order == order:
            return old
        expected = old.expected_weight if old and old.plane is plane else None
        self._buckets = old = None  # So that there are never two.
        in_order = order or self._default_order()
        buckets = make_buckets(self._parameters, in_order, plane, self._bucket_bytes)
        self._buckets = _Buckets(plane, order, buckets)
        if expected:
            self._buckets.expected_weight = expected
        return self._buckets

    def _default_order(self) -> range:
        return range(len(self._parameters) - 1, -1, -1)

    def _is_full(self, bucket: Bucket) -> bool:
        """A gradient may come more than once, under reentrant checkpoints."""
        arrivals, usual = self._arrivals, self._usual_arrivals
        return all(arrivals.get(i, 0) >= usual.get(i, 1) for i in reversed(bucket.indices))

    def _start_early(self, buckets: _Buckets, stop: int) -> None:
        self._is_early = False
        with contextlib.suppress(HetcclError):  # It comes again at the end, where it is handled.
            self._start(buckets, stop)
            self._is_early = True

    def _start_all(self, plane: DataPlane) -> None:
        buckets = self._buckets_on(plane)
        self._start(buckets, len(buckets.buckets))

    def _start(self, buckets: _Buckets, stop: int) -> None:
        for bucket in buckets.buckets[buckets.started : stop]:
            bucket.fill(self._gradients, self.scale / buckets.expected_weight)
            buckets.works += bucket.start_all_reduce(self._compress)
            buckets.started += 1

    def _finish(self, buckets: _Buckets) -> None:
        self._start(buckets, len(buckets.buckets))
        self._members.finish(buckets.works)
        buckets.reset()

    def _strains_half(self, buckets: _Buckets, total: float) -> bool:
        is_near = 1 / _HALF_SLACK <= total / buckets.expected_weight <= _HALF_SLACK
        return not is_near and any(p.dtype is torch.float16 for p in self._parameters)

    def _current_stream(self) -> torch.Stream | None:
        device = self._parameters[0].device
        return None if device.type == "cpu" else torch.accelerator.current_stream(device)


def _total_weight(reports: Reports) -> float:
    return sum(report.weight for report in reports.values())
