"""Lightning and transformers' Trainer through a SIGKILL and a join, against one plain process."""

import os
from collections import Counter, defaultdict

import lightning
import pytest
import torch
import transformers
from support import jobs
from support.elastic_jobs import TIMEOUT, await_applicants, die
from support.replicas import assert_close, batch, in_mid_backward, model, weights_of
from torch import nn
from torch.utils.data import DataLoader

import hetccl
from hetccl.integrations.lightning import ElasticStrategy
from hetccl.integrations.transformers import Trainer, TrainingArguments

SAMPLES, BATCH, ACCUMULATE, EPOCHS, STEPS_AN_EPOCH = 32, 2, 2, 3, 3
"""Three founders have 6 batches an epoch each, and so take 3 steps."""
DATA = batch(0, 0, SAMPLES)
STEPS = EPOCHS * STEPS_AN_EPOCH


def _losses(net, indices):
    x = DATA[indices.cpu()].to(indices.device)
    return (net(x) - x[:, :1].sin()).square()[:, 0]


class Script:
    """Kills member 0 in step 1, and admits member 3 in step 4, which is in mid-epoch."""

    def __init__(self, job, url, log):
        self._job, self._log = job, log
        # As under `hetccl run --elastic`.
        os.environ.update(RANK=str(job.rank), WORLD_SIZE=str(job.size), LOCAL_RANK="0")
        os.environ.update(HETCCL_STORE=url, HETCCL_INITIAL_RANKS="3")
        self.passes = Counter()
        if job.rank == 3:
            job.await_signal("room")

    def before_pass(self, replicated, net, indices):
        step = replicated.steps
        self.passes[step] += 1
        if (self._job.rank, step, self.passes[step]) == (0, 1, ACCUMULATE):
            in_mid_backward(net, die)
        if (step, self.passes[step]) == (4, 1) and self._job.rank != 3:
            self._job.signal("room")
            await_applicants(self._job, replicated)
        is_counted = (self._job.rank, step) not in ((0, 1), (3, 4))  # It dies; it has a stand-in.
        with open(self._log, "a") as file:
            print(step, *indices.tolist() * is_counted, file=file)


def _samples_by_step(log):
    steps = defaultdict(list)
    for line in log.read_text().splitlines():
        step, *indices = map(int, line.split())
        steps[step] += indices
    assert [len(steps[step]) for step in sorted(steps)] == [12, 8, 8, 8, 8, 12, 12, 12, 12]
    visits = Counter(index for indices in steps.values() for index in indices)
    assert len(visits) == SAMPLES and set(visits.values()) == {2, 3}  # 92 of three epochs' 96.
    return [torch.tensor(steps[step]) for step in range(STEPS)]


class Module(lightning.LightningModule):
    def __init__(self, seed, script=None):
        super().__init__()
        self.net, self.script, self.epoch_ends = model(seed), script, []

    def training_step(self, indices):
        if self.script:
            self.script.before_pass(self.trainer.strategy.job, self.net, indices)
        return _losses(self.net, indices).mean()

    def on_train_epoch_end(self):
        self.epoch_ends.append((self.current_epoch, self.global_step))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]  # By epoch.


def _fit(module, folder, loader=None, **options):
    trainer = lightning.Trainer(
        strategy=ElasticStrategy(timeout=TIMEOUT, **options),
        max_epochs=EPOCHS,
        accumulate_grad_batches=ACCUMULATE,
        gradient_clip_val=2.0,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, loader or DataLoader(range(SAMPLES), BATCH, shuffle=True))


def _with_lightning(job, url, folder):
    module = Module(job.rank, Script(job, url, folder / "log"))
    _fit(module, folder / str(job.rank), checkpoint=folder / "saved")
    return weights_of(module), module.epoch_ends


def _lightning_again(job, url, folder):
    os.environ["HETCCL_STORE"] = f"{url}/again"
    with pytest.raises(hetccl.UsageError, match="share_data=False"):
        _fit(Module(0), folder, DataLoader(range(SAMPLES), sampler=[0, 0]))
    _fit(
        module := Module(5),
        folder,
        DataLoader(range(SAMPLES), 6, True),
        checkpoint=folder / "saved",
    )
    return weights_of(module), module.epoch_ends


def test_lightning(url, tmp_path):
    results = jobs.run("nvidia:2,amd,cpu", _with_lightning, url, tmp_path, may_die=[0])
    (weights, ends), _, (newcomers, its_ends) = results[1:]
    assert ends == [(0, 3), (1, 6), (2, 9)] and its_ends == ends[1:] and newcomers == weights
    assert [path.parts[-3] for path in tmp_path.glob("*/checkpoints/epoch=2*")] == ["1"]

    (optimizer,), (scheduler,) = (alone := Module(0)).configure_optimizers()
    for step, indices in enumerate(_samples_by_step(tmp_path / "log"), 1):
        _losses(alone.net, indices).mean().backward()
        nn.utils.clip_grad_norm_(alone.parameters(), 2.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % STEPS_AN_EPOCH == 0:
            scheduler.step()
    assert_close(weights, weights_of(alone))

    # Started again from its last checkpoint, it has nothing left to do.
    assert jobs.run("cpu", _lightning_again, url, tmp_path) == [(weights, [])]


def _tokens(indices):
    return 1 + indices % 3


class TokenModel(nn.Module):
    """As in a language model, its samples have different numbers of labels."""

    def __init__(self, seed, before_pass=lambda net, indices: None):
        super().__init__()
        self.net, self.before_pass = model(seed), before_pass

    def forward(self, indices, labels, **named):
        self.before_pass(self.net, indices)
        total = (_losses(self.net, indices) * _tokens(indices)).sum()
        return {"loss": total / named["num_items_in_batch"]}


def _train(net, folder, batch_size, **elastic):
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=ACCUMULATE,
        num_train_epochs=EPOCHS,
        optim="sgd",
        learning_rate=0.2,
        max_grad_norm=2.0,
        save_strategy="epoch",
        disable_tqdm=True,
    )
    labels = [[0] * _tokens(n) + [-100] * (3 - _tokens(n)) for n in range(SAMPLES)]
    dataset = [{"indices": n, "labels": labels[n]} for n in range(SAMPLES)]
    return Trainer(net, arguments, train_dataset=dataset, elastic={"timeout": TIMEOUT, **elastic})


def _with_transformers(job, url, folder):
    script = Script(job, url, folder / "log")
    net = TokenModel(job.rank, lambda *arguments: script.before_pass(trainer.job, *arguments))
    trainer = _train(net, folder / str(job.rank), BATCH, checkpoint=folder / "saved")
    trainer.train()
    return weights_of(net), trainer.state.global_step, trainer.state.epoch


def _transformers_again(job, url, folder):
    trainer = _train(net := TokenModel(5), folder, 6, store=f"{url}/b", checkpoint=folder / "saved")
    trainer.train()
    return weights_of(net), trainer.state.global_step


def test_transformers(url, tmp_path):
    results = jobs.run("nvidia:2,amd,cpu", _with_transformers, url, tmp_path, may_die=[0])
    weights, *position = results[1]
    assert results[1] == results[2] == results[3] and position == [STEPS, EPOCHS]
    saved = sorted(path.parts[-3:-1] for path in tmp_path.glob("?/checkpoint-*/optimizer.pt"))
    assert saved == [("1", f"checkpoint-{step}") for step in (3, 6, 9)]

    optimizer = torch.optim.SGD((alone := model(0)).parameters(), lr=0.2)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, STEPS)
    for indices in _samples_by_step(tmp_path / "log"):
        ((_losses(alone, indices) * _tokens(indices)).sum() / _tokens(indices).sum()).backward()
        nn.utils.clip_grad_norm_(alone.parameters(), 2.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert_close(weights, weights_of(alone))
    assert jobs.run("cpu", _transformers_again, url, tmp_path) == [(weights, STEPS)]
