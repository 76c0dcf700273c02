"""The Llama example's elastic mode, against its ordinary mode on one rank."""

import contextlib
import io
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from support import jobs
from support.elastic_jobs import await_applicants, before, die
from support.jobs import patch
from support.scripts import free_port

from hetccl.elastic.protocol.tasks import Task
from hetccl.elastic.training import ElasticTrainer

FOLDER = Path(__file__).parents[2] / "examples" / "05_llama"


def _losses(script, folder, *arguments, **place):
    os.environ.update(MASTER_ADDR="127.0.0.1", **{k: str(v) for k, v in place.items()})
    common = [folder / "text.txt", "--model", "tiny", "--length", 16, "--batch", 5, "--lr", 0.01]
    sys.argv = [script, *map(str, [*common, *arguments])]
    sys.path.insert(0, str(FOLDER))
    with contextlib.redirect_stdout(out := io.StringIO()), pytest.raises(SystemExit) as end:
        runpy.run_path(str(FOLDER / script), run_name="__main__")
    assert not end.value.code
    return {int(n): float(x) for n, x in re.findall(r"step (\d+): loss ([\d.]+)", out.getvalue())}


def _alone(job, folder):
    options = ["--output", folder / "alone", "--steps", 7, "--save-every", 1]
    return _losses("train.py", folder, *options, RANK=0, WORLD_SIZE=1, MASTER_PORT=free_port())


def _with_a_replacement(job, url, folder):
    backward = ElasticTrainer.backward

    def scripted(trainer, loss):
        if (trainer.id, trainer.steps) == (0, 1):
            before(Task.COMMIT, die)
        if (trainer.id, trainer.steps) == (1, 3):
            job.signal("room")
            await_applicants(job, trainer)
        return backward(trainer, loss)

    patch(ElasticTrainer, "backward", scripted)
    if job.rank == 2:
        job.await_signal("room")
    output = folder / ("other" if job.rank == 2 else "out")
    options = ["--store", url, "--ranks", 2, "--output", output, "--steps", 5, "--limit", 2]
    return _losses("train_elastic.py", folder, *options, RANK=job.rank, WORLD_SIZE=3)


def _resumed_in_shards(job, url, folder, ports):
    output = folder / ("out" if job.rank < 2 else "other")
    options = ["--store", url, "--ranks", 4, "--output", output, "--steps", 7, "--shard"]
    place = {"RANK": job.rank % 2, "WORLD_SIZE": 2, "MASTER_PORT": ports[job.rank // 2]}
    return _losses("train_elastic.py", folder, *options, **place)


def _resumed_at_the_end(job, url, folder):
    options = ["--store", url, "--output", folder / "out", "--steps", 7]
    return _losses("train_elastic.py", folder, *options)


def test_it_equals_one_process_through_a_death_a_join_and_a_resume(url, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(9)))
    (expected,) = jobs.run("cpu", _alone, tmp_path)
    _, first, newcomer = jobs.run("nvidia,amd,cpu", _with_a_replacement, url, tmp_path, may_die=[0])
    (tmp_path / "out/checkpoint.pt").unlink()  # The copy of the other "host" must do.
    ports = free_port(), free_port()
    rest = jobs.run("nvidia:2,amd:2", _resumed_in_shards, url, tmp_path, ports)[0]
    assert len(expected) == 7 and first | rest == pytest.approx(expected, abs=2e-4)
    assert newcomer == {step: first[step] for step in (4, 5)} and [*rest] == [6, 7]

    # A job that was killed between its last checkpoint and the export has only that left to do.
    (exported := tmp_path / "out/model/model.safetensors").unlink()  # That of the first run.
    assert jobs.run("cpu", _resumed_at_the_end, url, tmp_path) == [{}] and exported.exists()
