"""What the members do together at the end of each backward pass, under the user's own loop."""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from hetccl.elastic.data_plane import DataPlane
from hetccl.elastic.protocol.records import MemberInfo
from hetccl.elastic.protocol.tasks import Request
from hetccl.elastic.session import Call, Drained, LeftOutError
from hetccl.engine.errors import UsageError
from hetccl.replication import repair
from hetccl.replication.accumulation import Passes, Weight
from hetccl.replication.local_replica import LocalReplica
from hetccl.replication.members import Members
from hetccl.replication.options import Options
from hetccl.replication.reducer import BucketOrder, Reducer
from hetccl.training import ElasticSampler

_log = logging.getLogger("hetccl")


class Progress:
    """The part of the job's own state that a checkpoint keeps."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def state_dict(self) -> dict[str, int]:
        return {"steps": self.steps}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.steps = state["steps"]


class SharedState:
    """The part of the job's own state that a newcomer needs, and a checkpoint does not."""

    def __init__(self) -> None:
        self.order = BucketOrder()
        self.batch_sizes: dict[int, int] = {}
        """By the id of each member that was in the last call."""
        self.checked: tuple[int, int] = (0, 0)
        """The step of the latest check for drift, and how many kinds of tensor it has covered."""

    def objects(self) -> dict[str, Any]:
        return {"hetccl.order": self.order, "hetccl.shared": self}

    def state_dict(self) -> tuple[Any, ...]:
        return self.batch_sizes, self.checked

    def load_state_dict(self, state: tuple[Any, ...]) -> None:
        self.batch_sizes, self.checked = state


class _Details(NamedTuple):
    """A member's part of its report that is not about the gradients."""

    contributes: bool
    is_draining: bool
    batch_size: int
    taken: list[list[int]]
    """The samples in its gradient, as the sampler names them."""
    learning_rates: list[float]


class Synchronizer:
    """Agrees on the gradient, repairs drift when that is due, and catches up if it was left out.

    Members join at the first agreed pass of a step, where the state is still that of its start.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        state: Mapping[str, Any],
        local: LocalReplica,
        members: Members,
        progress: Progress,
        shared: SharedState,
        options: Options,
    ) -> None:
        self.contributors: tuple[int, ...] = ()
        self.total_weight = 0.0
        """The sum of the members' weights in the last gradient."""
        self._has_warned = False
        self.weight, self.passes = Weight(local), Passes(local.parameters)
        self.reducer = Reducer(
            local.parameters, members, shared.order, options.bucket_bytes, options.compress
        )
        self._optimizer, self._local, self._members = optimizer, local, members
        self._progress, self._shared, self._options = progress, shared, options
        self._buffers = repair.BufferBroadcast(model, members)
        self._frozen = {name: p for name, p in model.named_parameters() if not p.requires_grad}
        self._sampler = next((x for x in state.values() if isinstance(x, ElasticSampler)), None)

    def begin(self) -> None:
        """The founders tell each other their batch sizes. A newcomer has been sent them."""

        def gather(plane: DataPlane) -> list[int]:
            return plane.control.all_gather_json(self._details(contributes=False).batch_size)

        call = Call("replicate()", gather, Request(boundary=True), may_drain=True)
        while not self._shared.batch_sizes:
            try:
                sizes, view = self._members.run(call)
                self._shared.batch_sizes = {
                    m.id: n for m, n in zip(view.members, sizes, strict=True)
                }
            except LeftOutError:
                self._members.rejoin()
        self._assign_samples()

    def on_gradient(self, index: int, is_syncing: bool) -> None:
        self.passes.on_gradient(index)
        if is_syncing:
            self.reducer.scale = self.weight.scale
            self.reducer.on_gradient(index, may_start=not self._is_check_due())

    def end_backward(self) -> None:
        """Makes the checks that come before this rank's gradient is offered to the others."""
        for name, parameter in self._frozen.items():
            if parameter.grad is not None:
                raise UsageError(
                    f"{name} was frozen when replicate was called, and now has a gradient; let it "
                    "require one at first, and freeze it after that call"
                )
        if self.passes.count and self.weight.is_given:
            raise UsageError("with weigh(), run all passes of a step but the last under no_sync()")
        # This also raises if FSDP2's collectives have failed, and so have left a wrong gradient.
        if self._members.is_elastic and self._local.on_any_shard(self._members.is_draining):
            self._members.drain()

    def agree(self) -> None:
        """A member that was left out takes the others' gradient, in each pass up to its own."""
        own_pass = self.passes.count
        next_pass, contributes = own_pass, True
        while next_pass <= own_pass:
            try:
                if self._members.is_out_of_step:
                    self._members.rejoin()
                    next_pass, contributes = 0, False
                if next_pass == 0:
                    self._repair_drift()
                self._reduce(next_pass, contributes)
                next_pass += 1
            except LeftOutError as error:
                _log.warning("%s", error)
        self.weight.reset()
        self.passes.on_agreed()

    def _reduce(self, number: int, contributes: bool) -> None:
        if not contributes:
            for parameter in self._local.parameters:
                parameter.grad = None
        reports = self.reducer.reduce(
            f"backward() {number + 1} of step {self._progress.steps}",
            self.weight.count if contributes else 0,
            self._details(contributes),
            Request(boundary=number == 0),
            may_drain=number == 0,
            also=self._buffers.receive,
        )
        details = {info: _Details(*report.details) for info, report in reports.items()}
        if (
            not self._members.is_elastic
            and number == 0
            and any(d.is_draining for d in details.values())
        ):
            raise Drained(0)  # A fixed group can only end as a whole.
        self._buffers.store()
        self._take_note(details)
        self._follow_learning_rates(next(iter(details.values())))
        self.total_weight = sum(report.weight for report in reports.values())

    def _details(self, contributes: bool) -> _Details:
        sampler = self._sampler
        batch_size, taken = (sampler.batch_size, sampler.taken()) if sampler else (0, [])
        rates = [group["lr"] for group in self._groups_with_a_rate()]
        return _Details(contributes, self._members.is_draining, batch_size, taken, rates)

    def _groups_with_a_rate(self) -> list[dict[str, Any]]:
        return [
            group for group in self._optimizer.param_groups if isinstance(group.get("lr"), float)
        ]

    def _follow_learning_rates(self, oldest: _Details) -> None:
        """A scheduler that follows each member's own metric would drive the replicas apart."""
        for group, rate in zip(self._groups_with_a_rate(), oldest.learning_rates, strict=False):
            if not self._has_warned and not math.isclose(group["lr"], rate):
                self._has_warned = True
                _log.warning(
                    "this member's learning rate is %g, and the oldest member's %g; all use the "
                    "oldest one's",
                    *(group["lr"], rate),
                )
            group["lr"] = rate

    def _take_note(self, details: Mapping[MemberInfo, _Details]) -> None:
        self.contributors = tuple(info.id for info, each in details.items() if each.contributes)
        self._shared.batch_sizes = {info.id: each.batch_size for info, each in details.items()}
        if self._sampler:
            self._sampler.commit([span for each in details.values() for span in each.taken])
        self._assign_samples()

    def _assign_samples(self) -> None:
        if self._sampler:
            self._sampler.assign(self._shared.batch_sizes, self._members.id)

    def _is_check_due(self) -> bool:
        every, steps = self._options.resync_every, self._progress.steps
        return bool(every and steps and steps % every == 0)

    def _repair_drift(self) -> None:
        """Each kind of tensor is a call of its own, before which members may join."""
        if not self._is_check_due():
            return
        steps = self._progress.steps
        kinds = repair.drifting_tensors(self._local.parameters, self._optimizer)
        checked_step, done = self._shared.checked
        for number, (kind, tensors) in enumerate(kinds.items()):
            if checked_step != steps or number >= done:
                self.reducer.release()
                repair.repair(self._members, kind, tensors, steps)
                self._shared.checked = steps, number + 1
