"""No progress is lost silently."""

import contextlib
import logging
import os
import resource
import shutil
import signal
import threading
import zipfile

import pytest
import torch
from support import jobs
from support.elastic_jobs import await_applicants, die
from support.jobs import patch
from support.replicas import (
    assert_equals_replay,
    batch,
    elastic,
    loss_of,
    model,
    optimize,
    own_replica,
    train,
)

import hetccl
from hetccl.elastic import Drained
from hetccl.replication.checkpoint_files import Snapshot


def _names(folder):
    return sorted(path.name for path in folder.glob("step-*"))


def _warnings():
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("hetccl").addHandler(handler)
    return lines


def _run(job, url, sizes, folders, steps):
    lines = _warnings()
    net = own_replica(job, sizes, model())
    options = {"checkpoint": folders[job.rank], "save_every": 2, **elastic(job, url)}
    return *train(net, steps, **options), lines


def test_a_checkpoint_opens_on_any_pool_and_the_newest_founder_wins(url, tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    _, history, _ = jobs.run("nvidia:3,amd:1", _run, f"{url}/1", (3, 1), [a, a, a, b], 5)[0]
    assert _names(a) == _names(b) == ["step-00000004", "step-00000005"]
    assert len([*(a / "step-00000005").iterdir()]) == 3

    # From three shards to two, which share their folder with a plain replica.
    _, more, _ = jobs.run("cpu:3", _run, f"{url}/2", (2, 1), [a, a, a], 7)[0]
    assert [*more] == [5, 6] and _names(a) == ["step-00000006", "step-00000007"]

    # The first two founders have nothing, and an older step.
    weights, last, lines = jobs.run("cpu:3", _run, f"{url}/3", (1, 1, 1), [c, b, a], 9)[0]
    assert [*last] == [7, 8] and _names(c) == ["step-00000008", "step-00000009"]
    assert lines == [
        "the job resumes at step 7, from member 2; member 0 had only step 0; "
        "member 1 had only step 5"
    ]
    assert_equals_replay(weights, history | more | last)


def _fixed(job, folder, steps, hidden=7):
    lines = _warnings()
    job.init_torch()
    return *train(model(hidden=hidden), steps, checkpoint=folder, save_every=2), lines


def _flip_a_bit(path):
    raw = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        raw[raw.index(archive.read("0")) + 9] ^= 1
    path.write_bytes(raw)


DAMAGES = {
    "a flipped bit": _flip_a_bit,
    "half a file": lambda path: os.truncate(path, path.stat().st_size // 2),
    "no file": os.remove,
}


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, jobs.run("cpu:2", _fixed, folder, 4)[0][1]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_passed_over_and_kept(four_steps, tmp_path, damage):
    folder, history = shutil.copytree(four_steps[0], tmp_path / "copy"), four_steps[1]
    DAMAGES[damage](folder / "step-00000004/shard-0-of-1.zip")
    damaged = [path.read_bytes() for path in folder.glob("step-00000004/*.zip")]
    weights, more, lines = jobs.run("cpu:2", _fixed, folder, 9)[0]
    assert [*more] == [*range(2, 9)] and "step-00000004 is damaged" in lines[0]
    assert_equals_replay(weights, history | more)
    (kept,) = folder.glob("step-00000004.replaced-*")
    assert [path.read_bytes() for path in kept.glob("*.zip")] == damaged


def _with_another_model(job, folder):
    with pytest.raises(hetccl.MismatchError, match=r"step-00000004 has .*0\.bias as float64\[7\]"):
        _fixed(job, folder, 9, hidden=8)


def test_a_checkpoint_of_another_model_is_refused_by_name(four_steps):
    jobs.run("cpu", _with_another_model, four_steps[0])
    assert _names(four_steps[0]) == ["step-00000002", "step-00000004"]


def _killed_while_writing(job, folder):
    write, is_writing = Snapshot.write, threading.Event()

    def never_finish(snapshot, files):
        if "claim-4" not in str(files):
            return write(snapshot, files)
        write(snapshot, files)
        is_writing.set()
        threading.Event().wait()

    def script(replicated):
        if replicated.steps == 5:  # So training has gone on beside the writing.
            assert is_writing.wait(60)
            job.signal("went on")
            die()

    patch(Snapshot, "write", never_finish)
    job.init_torch()
    train(model(), 9, script, checkpoint=folder, save_every=2)


def _killed_beside_a_witness(job, folder):
    if job.rank:
        return job.await_signal("went on")
    job.size = 1
    return _killed_while_writing(job, folder)


def test_saving_is_in_the_background_and_atomic(tmp_path):
    jobs.run("cpu:2", _killed_beside_a_witness, tmp_path, may_die=[0])
    assert _names(tmp_path) == ["step-00000002"]


def _terminated(job, url, folder):
    """The last rank gets its signal only when it is alone, and waits for others in vain."""

    def terminate():
        os.kill(os.getpid(), signal.SIGTERM)

    def when_alone(replicated):
        jobs.until(lambda: len(replicated.members) == 1)
        terminate()

    def script(replicated):
        if replicated.steps == 3 and job.rank == 0:
            terminate()
        elif replicated.steps == 3 and url:
            threading.Thread(target=when_alone, args=(replicated,)).start()

    if not url:
        job.init_torch()
    options = elastic(job, url, min_ranks=2, timeout=600) if url else {}
    with pytest.raises(Drained):
        train(model(), 9, script, checkpoint=folder / str(job.rank), **options)


@pytest.mark.parametrize("kind", ["fixed", "elastic"])
def test_sigterm_saves_and_ends_also_below_min_ranks(url, tmp_path, kind):
    jobs.run("cpu:2", _terminated, url if kind == "elastic" else None, tmp_path)
    assert _names(tmp_path / "0") == _names(tmp_path / "1") == ["step-00000003"]


def _late_with_more(job, url, folder, empty):
    lines = _warnings()

    def script(replicated):
        if (job.rank, replicated.steps) == (0, 1):
            job.signal("room")
            await_applicants(job, replicated)

    if job.rank:
        job.await_signal("room")
    options = elastic(job, url, initial_ranks=1)
    train(model(), 2, script, checkpoint=folder if job.rank else empty, **options)
    return lines


def test_a_newcomer_with_a_newer_checkpoint_says_so_and_keeps_it(url, four_steps, tmp_path):
    folder = shutil.copytree(four_steps[0], tmp_path / "copy")
    _, lines = jobs.run("cpu:2", _late_with_more, url, folder, tmp_path / "empty")
    assert "had saved step 4, but has joined a job that is only at step 1" in lines[0]
    assert "step-00000004" in _names(folder)


def _apart(job, url, folder):
    net = own_replica(job, (2,), model())
    with pytest.raises(hetccl.UsageError, match="no host would have a whole checkpoint"):
        train(net, 1, checkpoint=folder / str(job.rank), **elastic(job, url))


def test_shards_that_see_different_folders_are_refused(url, tmp_path):
    jobs.run("cpu:2", _apart, url, tmp_path)


def test_the_users_own_folders_stay_and_do_not_count(tmp_path):
    for name in ("step-00000001", "step-3"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.pt").touch()
    jobs.run("cpu", _fixed, tmp_path, 6)
    assert _names(tmp_path) == ["step-00000001", "step-00000004", "step-00000006", "step-3"]


def _on_a_full_disk(job, folder):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    with pytest.raises(hetccl.HetcclError, match=r"step 5 was not saved.*too large"):
        train(model(), 5, checkpoint=folder, save_every=2)


def test_a_save_that_fails_leaves_nothing_and_the_last_one_raises(tmp_path):
    jobs.run("cpu", _on_a_full_disk, tmp_path)
    assert not _names(tmp_path) and not [*tmp_path.rglob("shard-*")]


def _interrupted_in_the_optimizer(job, folder):
    job.init_torch()
    optimizer, _ = optimize(net := model())
    schedulers = torch.optim.lr_scheduler
    parts = [schedulers.LinearLR(optimizer), schedulers.MultiStepLR(optimizer, [1])]
    scheduler = schedulers.SequentialLR(optimizer, parts, [2])
    options = {"state": {"scheduler": scheduler}, "checkpoint": folder, "save_every": 2}
    replicated = hetccl.replicate(net, optimizer, **options)
    with contextlib.suppress(ZeroDivisionError):
        while True:
            loss_of(net, batch(job.rank, replicated.steps)).backward()
            optimizer.step(lambda: 1 / (3 - replicated.steps))
            scheduler.step()
    replicated.close()


def test_half_a_step_is_not_saved(tmp_path):
    jobs.run("cpu:2", _interrupted_in_the_optimizer, tmp_path)
    assert _names(tmp_path) == ["step-00000002"]


def _terminated_with_its_workers(job, folder):
    torch.multiprocessing.set_start_method("fork", force=True)
    job.init_torch()
    batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))

    def script(replicated):
        next(batches)
        if replicated.steps == 3:
            (worker,) = batches._workers
            os.kill(os.getpid(), signal.SIGTERM)
            worker.kill()
            worker.join()

    with pytest.raises(Drained):
        train(model(), 9, script, checkpoint=folder)


def test_sigterm_saves_though_it_has_ended_the_loaders_workers(tmp_path):
    jobs.run("cpu", _terminated_with_its_workers, tmp_path)
    assert _names(tmp_path) == ["step-00000003"]
