"""Data-parallel training in which every step is the step on its whole global batch.

A step is one round or more. In each, the members say which samples their gradients hold. If that is
the whole batch, they add the gradients up. If not, they share out what is missing, and go again.
"""

import contextlib
import functools
import logging
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch

from hetccl.elastic.group import Result
from hetccl.elastic.protocol.records import replicas_of
from hetccl.elastic.protocol.tasks import Request
from hetccl.elastic.session import Drained, LeftOutError
from hetccl.engine.errors import MismatchError, UsageError
from hetccl.replication.hooks import BackwardHooks
from hetccl.replication.local_replica import LocalReplica
from hetccl.replication.members import ElasticMembers
from hetccl.replication.options import DEFAULT_BUCKET_BYTES
from hetccl.replication.reducer import BucketOrder, Reducer, Reports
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

    positions: list[int]
    """Those in the global batch of the samples that its gradient holds."""
    terms: float = 0
    loss: float = 0
    speed: float = 0
    leaving: float = 0


class ElasticTrainer:
    """Takes the place of DDP, or of HSDP's replica dimension if FSDP2 has sharded the model.

    It also has the collectives of an `ElasticGroup`. Members join and drain only in `backward`, so
    a newcomer must call that before any collective.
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
        self._local = local = LocalReplica(model)
        self._micro_batch, self._speed = micro_batch or global_batch, self._slowest_shards(speed)
        self._timings = deque[float](maxlen=_TIMINGS)
        self._last_round: dict[int, _Progress] = {}
        """By member id. It is empty on a newcomer, which therefore takes no samples."""
        order = BucketOrder()
        batches = f"{samples} samples in batches of {global_batch} by seed {seed}"
        own = {"model": model, "optimizer": optimizer, batches: self.sampler, "hetccl.order": order}
        replica, everything = local.describe(start, ()), {**own, **(state or {})}
        self._group = ElasticMembers(store, local, replica, everything, self._steps, **options)
        self._reducer = Reducer(local.parameters, self._group, order, DEFAULT_BUCKET_BYTES)
        self._reducer.scale = global_batch  # Losses are divided by it, to keep the usual range.
        self._is_last_pass = False
        self._hooks = BackwardHooks(local.parameters, self._on_gradient, lambda: None)

    @property
    def id(self) -> int:
        return self._group.id

    @property
    def members(self) -> tuple[int, ...]:
        return self._group.members

    @property
    def steps(self) -> int:
        return self._steps()

    @property
    def retries(self) -> int:
        return self._group.retries

    def all_reduce(self, x: Any, op: str = "sum", *, compress: str | None = None) -> Result:
        return self._group.all_reduce(x, op, compress=compress)

    def broadcast(self, x: Any, root: int | None = None) -> Result:
        return self._group.broadcast(x, root)

    def all_gather(self, x: Any) -> Result:
        return self._group.all_gather(x)

    def reduce_scatter(self, x: Any, op: str = "sum", *, compress: str | None = None) -> Result:
        return self._group.reduce_scatter(x, op, compress=compress)

    def barrier(self) -> Result:
        return self._group.barrier()

    def counters(self) -> dict[str, Any]:
        return self._group.counters()

    def drain(self) -> None:
        self._group.drain()

    def close(self) -> None:
        self._leave(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error)

    @contextlib.contextmanager
    def step(self) -> Iterator[int]:
        """Only `backward` begins a step here, so the collectives inside are of the current one."""
        yield self.steps

    def backward(self, loss: Loss) -> Step:
        """Sets each `grad` to that of the mean loss on the next global batch, on all members.

        A member that is left out rejoins in here, and returns from the step that the job is at.
        """
        try:
            if self.id in self._last_round and self._last_round[self.id].leaving:
                raise Drained(0)
            while True:
                if self._group.is_out_of_step:
                    self._last_round = {}
                    self._timings.clear()
                    self._group.rejoin()
                try:
                    return self._step(loss)
                except LeftOutError as error:
                    _log.warning("%s", error)
        except BaseException as error:  # The others would otherwise wait for this rank.
            self._leave(error)
            raise

    def _steps(self) -> int:
        return self.sampler.step

    def _leave(self, error: BaseException | None) -> None:
        self._hooks.remove()
        self._group.leave(error)
        self._group.close()
        self._reducer.release()

    def _on_gradient(self, index: int) -> None:
        if self._is_last_pass:
            self._reducer.on_gradient(index)

    def _step(self, loss: Loss) -> Step:
        batch, progress = self.sampler.batch(self.steps), _Progress([], speed=self._speed or 0)
        missing = [*range(len(batch))]
        for parameter in self._local.parameters:
            parameter.grad = None
        while missing:
            positions = self._own_positions(missing) if self._last_round else []
            if self._last_round:
                progress = self._compute(loss, batch, positions, progress)
            reports = self._reducer.reduce(
                f"backward() of step {self.steps}",
                progress.terms / self._local.shard.total,
                progress,
                Request(boundary=True, early=not positions),
                may_drain=False,
                is_final=functools.partial(self._is_whole, len(batch)),
            )
            self._last_round = self._progress_by_member(reports)
            missing = self._missing(len(batch), reports)
        self.sampler.step += 1
        terms = sum(each.terms for each in self._last_round.values())
        mean = sum(each.loss for each in self._last_round.values()) / max(terms, 1)
        shares = {member: len(each.positions) for member, each in self._last_round.items()}
        return Step(self.steps - 1, mean, int(terms), shares)

    def _progress_by_member(self, reports: Reports) -> dict[int, _Progress]:
        """Each replica goes by the id of its member that holds this one's shard, or its last."""
        shard = self._local.shard.number
        spokesmen = (replica[min(shard, len(replica) - 1)] for replica in replicas_of(reports))
        return {info.id: _Progress(*reports[info].details) for info in spokesmen}

    def _missing(self, samples: int, reports: Reports) -> list[int]:
        rounds = self._progress_by_member(reports).values()
        holders = Counter(position for progress in rounds for position in progress.positions)
        if holders.total() > len(holders):
            raise MismatchError("two members took the same sample; all must run the same loop")
        return [position for position in range(samples) if position not in holders]

    def _is_whole(self, samples: int, reports: Reports) -> bool:
        return not self._missing(samples, reports)

    def _own_positions(self, positions: list[int]) -> list[int]:
        """This member's part of these positions in the batch. All work out the same split."""
        everyone = self._last_round
        staying = {
            member: each for member, each in everyone.items() if not each.leaving
        } or everyone
        if self.id not in staying:
            return []
        speeds = [each.speed for each in staying.values()]
        usual = statistics.median([speed for speed in speeds if speed] or [1.0])
        counts = split_batch(len(positions), [Capacity(speed or usual) for speed in speeds])
        place = list(staying).index(self.id)
        return positions[sum(counts[:place]) : sum(counts[: place + 1])]

    def _compute(
        self, loss: Loss, batch: list[int], positions: list[int], before: _Progress
    ) -> _Progress:
        start = time.perf_counter()
        terms, total = self._accumulate(loss, [batch[position] for position in positions])
        numbers = [terms, total, time.perf_counter() - start, self._group.is_draining]
        terms, total, seconds, leaving = self._local.add(numbers)
        if positions:
            self._timings.append(len(positions) * self._local.shard.total / seconds)
        elif self._timings:  # So that one that was slow once is tried again.
            self._timings.popleft()
        speed = self._speed or statistics.median(self._timings or [0.0])
        held = before.positions + positions
        return _Progress(held, before.terms + terms, before.loss + total, speed, leaving)

    def _accumulate(self, loss: Loss, indices: list[int]) -> tuple[float, float]:
        """FSDP2 needs as many passes of every shard, so one with no sample runs a stand-in."""
        shard, shards = self._local.shard
        size = self._micro_batch * shards
        terms, losses = 0, list[torch.Tensor]()
        for start in range(0, len(indices), size):
            own = indices[start : start + size][shard::shards]
            value = loss(own or indices[:1])
            value, count = value if isinstance(value, tuple) else (value, len(own))
            weight = shards / self._reducer.scale if own else 0.0  # FSDP2 averages over the shards.
            self._is_last_pass = start + size >= len(indices)
            (value * weight).backward()
            self._is_last_pass = False
            if own:
                terms += int(count)
                losses.append(value.detach())
        self._group.await_device()
        return terms, sum(map(float, losses))

    def _slowest_shards(self, speed: float | None) -> float | None:
        """All shards must split a batch alike, and they go at the pace of the slowest."""
        speeds = [0.0] * self._local.shard.total
        speeds[self._local.shard.number] = speed or 0.0
        return min(filter(None, self._local.add(speeds)), default=None)
