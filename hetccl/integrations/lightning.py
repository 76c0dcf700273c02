"""A strategy that makes a Lightning script elastic."""

import contextlib
import dataclasses
import math
import signal
from collections.abc import Callable
from typing import Any

from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from hetccl.engine.errors import UsageError
from hetccl.integrations.framework_job import (
    FrameworkJob,
    SharedLoader,
    elastic_options,
    own_device,
)

__all__ = ["ElasticStrategy"]


class ElasticStrategy(SingleDeviceStrategy):  # type: ignore[misc]
    """Takes the place of `strategy="ddp"`. Each process is a member, with one device."""

    strategy_name = "hetccl_elastic"

    def __init__(
        self, store: str | None = None, *, share_data: bool = True, seed: int = 0, **options: Any
    ) -> None:
        """`options` are those of `hetccl.replicate`. `seed` sets the order of the samples."""
        self._options = elastic_options({"store": store, **options})
        super().__init__(device=own_device())
        self.job: FrameworkJob | None = None
        """The job, from the start of training on."""
        self._shares_data, self._seed = share_data, seed
        self._loader: SharedLoader | None = None
        self._counters: _Counters | None = None

    @property
    def is_global_zero(self) -> bool:
        return self.job is None or self.job.is_oldest

    def process_dataloader(self, dataloader: object) -> object:
        if not self._shares_data or not self.lightning_module.trainer.training:
            return dataloader
        if self._loader:
            raise UsageError(
                "hetccl can share out only one DataLoader, which is not reloaded; pass "
                "share_data=False, and give each member different data"
            )
        founders = self._options.policies["initial_ranks"]
        self._loader = SharedLoader(dataloader, founders, self._seed)
        return self._loader

    def on_train_start(self) -> None:
        module = self.lightning_module
        trainer = module.trainer
        if len(self.optimizers) != 1 or not module.automatic_optimization:
            raise UsageError("ElasticStrategy needs automatic optimization, with one optimizer")
        self._counters = _Counters(trainer)
        configs = enumerate(self.lr_scheduler_configs)
        state = {f"scheduler {number}": config.scheduler for number, config in configs}
        state |= {"precision": self.precision_plugin, "counters": self._counters}
        state["callbacks"] = _Callbacks(trainer)
        # Lightning's own handler acts only between batches, and so not while the job waits.
        if trainer._signal_connector._original_handlers.get(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        options = dataclasses.replace(self._options, first_step=trainer.global_step)
        self.job = FrameworkJob(module, self.optimizers[0], state, options, self._loader)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._counters:
            self._counters.move_to_step(at_its_end=False)

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **named: Any) -> Tensor:
        job, counters = self.job, self._counters
        assert job and counters
        context: Callable[[], Any] = contextlib.nullcontext
        if self.lightning_module.trainer.fit_loop._should_accumulate():
            context = job.no_sync
        else:
            job.weigh_step()
        with context():
            loss: Tensor = super().backward(closure_loss, optimizer, *args, **named)
        counters.move_to_step(at_its_end=True)  # It may have been left out, and have caught up.
        return loss

    def on_train_end(self) -> None:
        self._end(None)

    def on_exception(self, exception: BaseException) -> None:
        self._end(exception)

    def _end(self, error: BaseException | None) -> None:
        self._loader = None
        if self.job:
            self.job.end(error)


class _Callbacks:
    """The best checkpoint so far, and the patience that is left."""

    def __init__(self, trainer: Any) -> None:
        own = (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks)
        self._by_key = {callback.state_key: callback for callback in own}

    def state_dict(self) -> dict[str, Any]:
        return {key: callback.state_dict() for key, callback in self._by_key.items()}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for key in self._by_key.keys() & states.keys():
            self._by_key[key].load_state_dict(states[key])


class _Counters:
    """Lightning's position in the run. A newcomer's epochs must end when the others' do."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        self._has_moved = False

    def state_dict(self) -> int:
        return int(self._trainer.global_step)

    def load_state_dict(self, step: int) -> None:
        jump = step - self._trainer.global_step
        total = self._loop.automatic_optimization.optim_progress.optimizer.step.total
        total.ready, total.completed = total.ready + jump, step
        self._loop._batches_that_stepped = step
        self._has_moved = math.isfinite(self._trainer.num_training_batches)
        if self._has_moved:
            epochs = self._trainer.fit_loop.epoch_progress
            jump = step // self._steps_per_epoch() - epochs.current.processed
            for tracker in (epochs.total, epochs.current):
                _advance(tracker, jump)

    def move_to_step(self, at_its_end: bool) -> None:
        """After a load, makes the running batch the first or the last of the loaded step."""
        if not self._has_moved:
            return
        self._has_moved = False
        trainer, batches = self._trainer, self._loop.batch_progress
        per_step, per_epoch = trainer.accumulate_grad_batches, trainer.num_training_batches
        before = trainer.global_step % self._steps_per_epoch() * per_step
        number = min(before + per_step, per_epoch) if at_its_end else before + 1
        _advance(batches.total, trainer.current_epoch * per_epoch + number - batches.total.ready)
        _advance(batches.current, number - batches.current.ready)
        fetcher = trainer.fit_loop._data_fetcher
        fetcher.fetched = number
        fetcher.done = batches.is_last_batch = number == per_epoch

    def _steps_per_epoch(self) -> int:
        trainer = self._trainer
        return int(-(-trainer.num_training_batches // trainer.accumulate_grad_batches))


def _advance(tracker: Any, by: int) -> None:
    for field in dataclasses.fields(tracker):
        setattr(tracker, field.name, getattr(tracker, field.name) + by)
