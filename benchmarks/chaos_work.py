"""What the members do while chaos.py injects faults, and how their results are checked."""

import contextlib
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

import hetccl
from hetccl.elastic import LeftOutError

Report = Callable[[tuple[int, Any]], None]
"""Takes a step's number and its outcome, which must be the same on every member."""


class Work(Protocol):
    def run(self, report: Report, **options: Any) -> None: ...

    def check(self, outcomes: Mapping[int, Any]) -> str:
        """Raises if any step's outcome is wrong, and otherwise says what was checked."""


class Sums:
    """All-reduces on an `ElasticGroup`. Its state is a checksum of all results so far."""

    def run(self, report: Report, **options: Any) -> None:
        chain = np.zeros(1, np.int64)
        with hetccl.ElasticGroup(**options, state={"chain": chain}) as group:
            while True:
                with contextlib.suppress(LeftOutError):
                    result = group.all_reduce(self._input(group.id, group.steps))
                    chain[0] = zlib.crc32(result.value.data, int(chain[0]))
                    report((result.step, (result.contributors, int(chain[0]))))
                    time.sleep(0.002)

    def check(self, outcomes: Mapping[int, Any]) -> str:
        chain = 0
        for step in range(len(outcomes)):
            contributors, reported = outcomes[step]
            total = np.sum([self._input(member, step) for member in contributors], axis=0)
            chain = zlib.crc32(total.data, chain)
            if chain != reported:
                raise RuntimeError(f"a wrong sum in step {step}")
        return "every sum is right"

    @staticmethod
    def _input(member: int, step: int) -> np.ndarray[Any, Any]:
        count = (1, 1000, 100_000)[step % 3]
        return ((np.arange(count) * (member + 2) + step) % 1009).astype(np.float32)


class Training:
    """A user's loop under `replicate`, which one process replays from the recorded contributors."""

    def __init__(self) -> None:
        import torch._dynamo  # Each member's optimizer would import it.

        import hetccl.replication  # noqa: F401

        self._torch = torch
        torch.set_num_threads(1)

    def run(self, report: Report, **options: Any) -> None:
        model, optimizer = self._learner()
        model[1].register_full_backward_hook(lambda *_: time.sleep(0.005))  # Faults strike here.
        with hetccl.replicate(model, optimizer, bucket_cap_mb=0.001, **options) as job:
            while True:
                self._loss(model, [job.id], job.steps).backward()
                optimizer.step()
                optimizer.zero_grad()
                report((job.steps - 1, (job.contributors, self._weights(model).numpy().tobytes())))

    def check(self, outcomes: Mapping[int, Any]) -> str:
        (model, optimizer), furthest = self._learner(), 0.0
        for step in range(len(outcomes)):
            contributors, weights = outcomes[step]
            self._loss(model, contributors, step).backward()
            optimizer.step()
            optimizer.zero_grad()
            furthest = max(
                furthest, abs(self._weights(model).numpy() - np.frombuffer(weights)).max()
            )
            if not furthest < 1e-9:
                raise RuntimeError(
                    f"after step {step}, the weights are {furthest} from the replay's"
                )
        return f"the weights stayed within {furthest:.0e} of a replay in one process"

    def _learner(self) -> tuple[Any, Any]:
        torch, nn = self._torch, self._torch.nn
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 1))
        return model.double(), torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)

    def _loss(self, model: Any, members: Any, step: int) -> Any:
        rows = [np.random.default_rng([member, step]).normal(size=(4, 8)) for member in members]
        x = self._torch.from_numpy(np.concatenate(rows))
        return (model(x) - x[:, :1].sin()).square().mean()

    def _weights(self, model: Any) -> Any:
        return self._torch.nn.utils.parameters_to_vector(model.parameters()).detach()


WORK: dict[str, Callable[[], Work]] = {"sums": Sums, "training": Training}
