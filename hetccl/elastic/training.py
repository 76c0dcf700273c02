"""Data-parallel training on an elastic group: every step is the step on its whole global batch.

A step is one round or more. In each, the members say which samples their gradients hold. If that is
the whole batch, they add the gradients up. If not, they share out what is missing, and go again.
"""

import contextlib
import functools
import logging
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from hetccl.elastic import gradients
from hetccl.elastic.data_plane import DataPlane
from hetccl.elastic.group import ElasticGroup
from hetccl.elastic.protocol.records import View
from hetccl.elastic.protocol.tasks import Request
from hetccl.elastic.session import Drained, LeftOutError, new_name
from hetccl.engine.errors import MismatchError, UsageError
from hetccl.training import Capacity, Sampler, split_batch

_log = logging.getLogger("hetccl")
_TIMINGS = 5

Loss = Callable[[list[int]], torch.Tensor | tuple[torch.Tensor, int]]
"""Takes samples' indices and returns the sum of their losses. If that has not one term for each
sample, such as one for each token, it also returns the number of terms."""


class Step(NamedTuple):
    """What `ElasticTrainer.backward` returns. It is the same on every member."""

    number: int
    loss: float
    """The mean loss over the global batch."""
    terms: int
    """The number of terms in that mean: samples, or what the loss function counts."""
    shares: dict[int, int]
    """How many samples each member took, by id."""


class _Progress(NamedTuple):
    """What a replica has done in this step."""

    samples: float = 0
    terms: float = 0
    loss: float = 0
    speed: float = 0
    leaving: float = 0


class _Round(NamedTuple):
    progress_by_member: dict[int, _Progress]
    missing: list[int]
    sums: gradients.Sums


class ElasticTrainer(ElasticGroup):
    """Takes the place of DDP, or of HSDP's replica dimension if FSDP2 has sharded the model.

    Members join and drain only in `backward`, so a newcomer must call that before any collective.
    """

    def __init__(
        self,
        store: str | None,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        samples: int,
        global_batch: int,
        micro_batch: int | None = None,
        seed: int = 0,
        start: int = 0,
        speed: float | None = None,
        state: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """`start` is the step of a restored checkpoint. `options` are those of `ElasticGroup`."""
        if micro_batch is not None and micro_batch < 1:
            raise UsageError(f"micro_batch is {micro_batch}; give at least 1 sample, or None")
        self.sampler = Sampler(samples, global_batch, [Capacity(speed or 1)], rank=0, seed=seed)
        self.sampler.step = start
        self._scale = global_batch
        """Sums of losses are divided by this, to keep their gradients in the usual range."""
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._micro_batch, self._speed = micro_batch or global_batch, speed
        self._timings = deque[float](maxlen=_TIMINGS)
        self._last_round: dict[int, _Progress] = {}
        """By member id. It is empty on a newcomer, which therefore takes no samples."""
        self._shard_group = _shard_group(self._parameters)
        if self._shard_group:
            self._form_replica(self._shard_group)
        order = f"{samples} samples in batches of {global_batch} by seed {seed}"
        everything = {"model": model, "optimizer": optimizer, order: self.sampler}
        super().__init__(store, state={**everything, **(state or {})}, **options)
        self._in_step = True

    @property
    def steps(self) -> int:
        return self.sampler.step

    @contextlib.contextmanager
    def step(self) -> Iterator[int]:
        """Only `backward` begins a step here, so the collectives inside are of the current one."""
        yield self.steps

    def backward(self, loss: Loss) -> Step:
        """Sets each `grad` to that of the mean loss on the next global batch, on all members.

        A member that is left out rejoins in here, and returns from the step that the job is at.
        """
        if self.id in self._last_round and self._last_round[self.id].leaving:
            self.close()
            raise Drained(0)
        with self._closing_on_error():
            while True:
                if self._session.is_out_of_step:
                    self._last_round = {}
                    self._timings.clear()
                    self._session.join()
                try:
                    return self._step(loss)
                except LeftOutError as error:
                    _log.warning("%s", error)

    def _step(self, loss: Loss) -> Step:
        batch, progress = self.sampler.batch(self.steps), _Progress(speed=self._speed or 0)
        held = np.zeros(len(batch), np.int32)  # 1 where this member's gradient has the sample.
        missing = [*range(len(batch))]
        for parameter in self._parameters:
            parameter.grad = None
        while missing:
            positions = self._own_positions(missing) if self._last_round else []
            if self._last_round:
                held[positions] = 1
                progress = self._compute(
                    loss, [batch[position] for position in positions], progress
                )
            signature = f"backward() of step {self.steps}"
            body = functools.partial(self._round, progress, held)
            request = Request(boundary=True, early=not positions)
            (self._last_round, missing, sums), _ = self._run_until_committed(
                signature, body, request, may_drain=False
            )
        terms = sum(progress.terms for progress in self._last_round.values())
        gradients.store(sums, self._scale / max(terms, 1))
        self.sampler.step += 1
        mean = sum(progress.loss for progress in self._last_round.values()) / max(terms, 1)
        shares = {member: int(progress.samples) for member, progress in self._last_round.items()}
        return Step(self.steps - 1, mean, int(terms), shares)

    def _run_until_committed(
        self, signature: str, body: Callable[[DataPlane], Any], request: Request, may_drain: bool
    ) -> tuple[Any, View]:
        """If one shard is left out then all are, though the others may hold a result that stands.

        They compare only after a call that stood. Otherwise none has a result, and one may still
        be joining, which it cannot finish while the others wait for it here.
        """
        try:
            outcome = super()._run_until_committed(signature, body, request, may_drain)
        except LeftOutError:
            if self._missed_call_stood():
                self._is_any_shard_left_out(True)
            raise
        if self._is_any_shard_left_out(False):
            # The replica has been dropped, so this raises as soon as this shard has heard so.
            super()._run_until_committed(signature, lambda data_plane: None, request, may_drain)
        return outcome

    def _is_any_shard_left_out(self, is_this: bool) -> bool:
        with self._closing_on_error():
            return any(self._add_over_shards([is_this]))

    def _missed_call_stood(self) -> bool:
        """Whether the call that this member was left out of stood. If it is unknown, it may
        have."""
        member = self._session.member
        history = member.view.history if member.view else ()
        drops = [change for change in history if self.id in dict(change.events)]
        return not drops or drops[-1].done > member.done

    def _add_over_shards(self, numbers: list[float]) -> list[float]:
        if not self._shard_group:
            return numbers
        device = self._parameters[0].device  # Not every device has float64.
        sums = torch.tensor(numbers, dtype=torch.float64 if device.type == "cpu" else torch.float32)
        sums = sums.to(device)
        dist.all_reduce(sums, group=self._shard_group)
        return sums.tolist()

    def _own_positions(self, positions: list[int]) -> list[int]:
        """This member's part of these positions in the batch. All work out the same split."""
        staying = {
            member: t for member, t in self._last_round.items() if not t.leaving
        } or self._last_round
        usual = statistics.median([t.speed for t in staying.values() if t.speed] or [1.0])
        counts = split_batch(len(positions), [Capacity(t.speed or usual) for t in staying.values()])
        count_of = dict(zip(staying, counts, strict=True))
        start = sum(count for member, count in count_of.items() if member < self.id)
        return positions[start : start + count_of.get(self.id, 0)]

    def _compute(self, loss: Loss, indices: list[int], before: _Progress) -> _Progress:
        start = time.perf_counter()
        terms, total = self._accumulate(loss, indices)
        numbers = [terms, total, time.perf_counter() - start, self._session.draining]
        terms, total, seconds, leaving = self._add_over_shards(numbers)
        if indices:
            self._timings.append(len(indices) * self._shards / seconds)
        elif self._timings:  # So that one that was slow once is tried again.
            self._timings.popleft()
        speed = self._speed or statistics.median(self._timings or [0.0])
        samples = before.samples + len(indices)
        return _Progress(samples, before.terms + terms, before.loss + total, speed, leaving)

    def _accumulate(self, loss: Loss, indices: list[int]) -> tuple[float, float]:
        """FSDP2 needs as many passes of every shard, so one with no sample runs a stand-in."""
        shard, size = self._session.member.info.shard, self._micro_batch * self._shards
        terms, losses = 0, list[torch.Tensor]()
        for start in range(0, len(indices), size):
            own = indices[start : start + size][shard :: self._shards]
            value = loss(own or indices[:1])
            value, count = value if isinstance(value, tuple) else (value, len(own))
            weight = self._shards / self._scale if own else 0.0  # FSDP2 averages over the shards.
            (value * weight).backward()
            if own:
                terms += int(count)
                losses.append(value.detach())
        self._await_device(self._parameters[0])
        return terms, sum(map(float, losses))

    def _round(
        self, progress: _Progress, held: np.ndarray[Any, Any], data_plane: DataPlane
    ) -> _Round:
        comm, table = data_plane.comm, np.empty((data_plane.comm.size, len(progress)))
        comm.all_gather(table, np.array(progress, np.float64))
        used = [parameter.grad is not None for parameter in self._parameters]
        counts = np.concatenate([held, used], dtype=np.int32)
        comm.all_reduce(counts)
        holders, users = np.split(counts, [len(held)])
        if holders.max() > 1:
            raise MismatchError("two members took the same sample; all must run the same loop")
        rows = zip(data_plane.replica_group, table.tolist(), strict=True)
        missing = np.flatnonzero(holders == 0).tolist()
        wanted = [p for p, n in zip(self._parameters, users, strict=True) if n and not missing]
        progress_by_member = {info.id: _Progress(*row) for info, row in rows}
        return _Round(progress_by_member, missing, gradients.all_reduce(comm, wanted))

    def _form_replica(self, group: dist.ProcessGroup) -> None:
        name = torch.frombuffer(bytearray(new_name().encode()), dtype=torch.uint8)
        name = name.to(self._parameters[0].device)
        dist.broadcast(name, group=group, group_src=0)
        self._shards = group.size()
        self._replica = bytes(name.tolist()).decode(), group.rank()
        # All shards must split a batch alike, and they go at the pace of the slowest.
        own = [0.0] * self._shards
        own[group.rank()] = self._speed or 0
        self._speed = min(filter(None, self._add_over_shards(own)), default=None)


def _shard_group(parameters: Sequence[Any]) -> dist.ProcessGroup | None:
    meshes = {getattr(parameter, "device_mesh", None) for parameter in parameters}
    if len(meshes) != 1 or any(mesh and mesh.ndim > 1 for mesh in meshes):
        raise UsageError(
            "the model needs parameters to train, either all plain or all sharded on one mesh of "
            "one dimension; the elastic group is the replica dimension, so shard only in a replica"
        )
    mesh = meshes.pop()
    return None if mesh is None else mesh.get_group()
