"""Stand-ins for transformers' `Trainer` and `TrainingArguments` that make a script elastic."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from accelerate.utils import patch_environment

from hetccl.engine.errors import UsageError
from hetccl.integrations.framework_job import (
    FrameworkJob,
    SharedLoader,
    elastic_options,
    own_device,
)

__all__ = ["Trainer", "TrainingArguments"]

_LAUNCHER_VARIABLES = (
    *("LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE"),
    *("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"),
)
"""accelerate would make a fixed group on seeing one of these."""


class TrainingArguments(transformers.TrainingArguments):  # type: ignore[misc]
    """To transformers, each member is a job of one process with one device."""

    is_oldest_member = True

    @functools.cached_property
    def _setup_devices(self) -> torch.device:
        device = own_device()
        with _alone_on(device):
            _ = super()._setup_devices
        self._n_gpu = 0 if device.type == "cpu" else 1
        return own_device()  # transformers has made the first device the current one.

    @property
    def should_save(self) -> bool:
        return self.is_oldest_member


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Trains as a member of an elastic job."""

    def __init__(self, *args: Any, elastic: Mapping[str, Any] | None = None, **named: Any) -> None:
        """`elastic` holds the arguments of `hetccl.replicate`, and may hold `share_data`."""
        arguments = dict(elastic or {})
        self._shares_data = arguments.pop("share_data", True)
        self._options = elastic_options(arguments)
        super().__init__(*args, **named)
        if not isinstance(self.args, TrainingArguments):
            raise UsageError("import TrainingArguments from hetccl.integrations.transformers too")
        self.job: FrameworkJob | None = None
        """The job, from the start of training on."""
        self._loader: SharedLoader | None = None
        self._steps_per_epoch = 1
        self.add_callback(_Callback(self))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **named: Any) -> Any:
        if resume_from_checkpoint:
            raise UsageError(
                "an elastic job resumes from a checkpoint of its own; in place of "
                'resume_from_checkpoint, pass elastic={"checkpoint": FOLDER, "save_every": STEPS}'
            )
        error = None
        try:
            return super().train(None, *args, **named)
        except BaseException as caught:
            error = caught
            raise
        finally:
            if self.job:
                self.job.end(error)

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if not self._shares_data:
            return loader
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        self._loader = SharedLoader(loader, self._options.policies["initial_ranks"], seed)
        return self._loader

    def set_initial_training_values(self, *args: Any, **named: Any) -> Any:
        values = super().set_initial_training_values(*args, **named)
        _, self._steps_per_epoch, *_ = values
        return values

    def get_batch_samples(self, batches: Any, count: int, device: torch.device) -> Any:
        is_finished = self.state.global_step >= self.state.max_steps  # As a restored job may be.
        return super().get_batch_samples(batches, 0 if is_finished else count, device)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        assert self.job is not None
        if not self.accelerator.sync_gradients:
            with self.job.no_sync():
                return super().training_step(model, inputs, num_items_in_batch)
        self.job.weigh_step(None if num_items_in_batch is None else float(num_items_in_batch))
        return super().training_step(model, inputs, num_items_in_batch)

    def _load_best_model(self) -> None:
        if self.job:  # Its last checkpoint must have the last weights.
            self.job.end(None)
        super()._load_best_model()

    def _join(self) -> None:
        state = {"scheduler": self.lr_scheduler, "trainer": _TrainerState(self)}
        if self.accelerator.scaler:
            state["scaler"] = self.accelerator.scaler
        fact = f"a schedule of {self.state.max_steps} steps"
        options = dataclasses.replace(self._options, more_facts=(fact,))
        optimizer = self.optimizer.optimizer  # Out of accelerate's wrapper.
        self.job = FrameworkJob(self.model, optimizer, state, options, self._loader)


class _TrainerState:
    """The trainer's count of steps and its best checkpoint, as part of the job's state."""

    _FIELDS = ("global_step", "best_metric", "best_global_step", "best_model_checkpoint")

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._trainer.state, name) for name in self._FIELDS}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        trainer._globalstep_last_logged += state["global_step"] - trainer.state.global_step
        for name in self._FIELDS:
            setattr(trainer.state, name, state[name])


class _Callback(transformers.TrainerCallback):  # type: ignore[misc]
    """Joins the job, and keeps a newcomer's epochs in step with the others'."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer._join()
        control.should_training_stop = state.global_step >= state.max_steps
        self._follow_the_job(args, state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._follow_the_job(args, state)
        if state.global_step % self._trainer._steps_per_epoch == 0:
            control.should_epoch_stop = True

    def _follow_the_job(self, args: Any, state: Any) -> None:
        assert self._trainer.job is not None
        args.is_oldest_member = self._trainer.job.is_oldest
        state.epoch = state.global_step / self._trainer._steps_per_epoch


@contextlib.contextmanager
def _alone_on(device: torch.device) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in _LAUNCHER_VARIABLES if name in os.environ}
    try:
        with patch_environment(accelerate_torch_device=str(device)):
            yield
    finally:
        os.environ.update(hidden)
