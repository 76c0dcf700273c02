"""`replicate` on CUDA tensors, whose hooks run on autograd's own thread."""

import os
import signal
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.elastic_jobs import await_applicants, die, serving
from support.gpu_jobs import MANY_QUEUES, device_of, hold, on_gpu
from support.jobs import until
from support.replicas import (
    SMALL_BUCKETS,
    assert_close,
    assert_equals_replay,
    batch,
    elastic,
    in_mid_backward,
    loss_of,
    model,
    optimize,
    own_replica,
    sharded,
    train,
    weights_of,
)
from torch.utils.checkpoint import checkpoint

import hetccl
from hetccl.elastic import Drained
from hetccl.training import shard_mesh

pytestmark = pytest.mark.gpu


def _beside_ddp(job):
    job.init_torch()
    ours, theirs = model().cuda(), model().cuda()
    ddp = torch.nn.parallel.DistributedDataParallel(
        theirs, process_group=dist.new_group(backend="nccl")
    )
    optimizers = [optimize(net)[0] for net in (ours, theirs)]
    scalers = [torch.amp.GradScaler(init_scale=4) for _ in optimizers]
    replicated = hetccl.replicate(ours, optimizers[0], bucket_cap_mb=SMALL_BUCKETS)
    forwards = partial(checkpoint, ours, use_reentrant=True), ddp
    for step in range(4):
        x = batch(job.rank, step).cuda().requires_grad_()
        overflow = float("inf") if (job.rank, step) == (1, 1) else 1
        for forward, optimizer, scaler in zip(forwards, optimizers, scalers, strict=True):
            scaler.scale(loss_of(forward, x) * overflow).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert replicated.steps == 3
    assert_close(weights_of(ours), weights_of(theirs))


def test_it_equals_ddp_over_nccl():
    on_gpu("cuda:2", _beside_ddp)


def _with_a_held_stream(job):
    job.init_torch()
    net, x = model().cuda(), batch(job.rank, 0).cuda()
    with hetccl.replicate(net, optimize(net)[0], bucket_cap_mb=SMALL_BUCKETS):
        for _ in range(2):  # These load the kernels, and settle the buckets.
            loss_of(net, x).backward()
            net.zero_grad()
        torch.cuda.synchronize()
        release = hold()
        loss_of(net, x).backward()
        release()
        return net[0].bias.grad.tolist()


def test_without_a_store_the_host_does_not_wait_for_the_device():
    loss_of(net := model(), torch.cat([batch(0, 0), batch(1, 0)])).backward()
    for gradient in on_gpu("cuda:1@a,cuda:1@b", _with_a_held_stream, MANY_QUEUES):
        assert_close(gradient, net[0].bias.grad.tolist())


def _by_island(job):
    job.init_torch()
    return train(sharded(model(), shard_mesh()), 3, resync_every=2)


def test_islands_of_three_and_two():
    for result in on_gpu("cuda:3@a,cuda:2@b", _by_island):
        assert_equals_replay(*result)


def _with_local_steps(job):
    job.init_torch()
    net = model().cuda() if job.rank < 2 else model()
    before = weights_of(net)
    weights, _ = train(net, 12, sync_every=4, outer_momentum=0, compress="int8")
    return before, weights


def test_local_steps_between_a_gpu_and_the_host():
    (before, weights), *others = on_gpu("cuda:2,cpu:1", _with_local_steps)
    assert others == [(before, weights)] * 2
    torch.nn.utils.vector_to_parameters(
        torch.tensor(weights).double(), (net := model()).parameters()
    )
    assert loss_of(net, batch(9, 9, 99)) < 0.7 * loss_of(model(), batch(9, 9, 99))


def _eventful(url, folder, job):
    """Two plain replicas found the job. One dies, and a sharded one takes its place."""
    net = own_replica(job, (1, 1, 2), model(job.rank), device_of(job))

    def script(replicated):
        if (job.rank, replicated.steps) == (1, 1):
            in_mid_backward(net, die)
        if (job.rank, replicated.steps) == (0, 2):
            job.signal("room")
            await_applicants(job, replicated, 2)

    if job.rank > 1:
        job.await_signal("room")
    options = {"checkpoint": folder, "save_every": 2, **elastic(job, url, initial_ranks=2)}
    return train(net, 4, script, **options)


def test_a_death_in_mid_backward_and_a_sharded_newcomer(tmp_path):
    with serving() as url:
        body = partial(_eventful, url, tmp_path)
        results = on_gpu("cuda:2@a,cuda:2@b", body, may_die=[1])
    (weights, history), (newcomers, _) = results[0], results[3]
    assert [*history.values()] == [(0, 1), (0,), (0, 2, 3), (0, 2, 3)]
    assert_equals_replay(weights, history)
    assert_close(newcomers, weights)
    assert (tmp_path / "step-00000004").exists()


def _terminated_inside_backward(url, job):
    def terminate(replicated):
        until(lambda: len(replicated.members) == 1)
        os.kill(os.getpid(), signal.SIGTERM)

    def script(replicated):
        if replicated.steps == 1 and job.rank:
            replicated.drain()
        elif replicated.steps == 1:
            threading.Thread(target=terminate, args=(replicated,)).start()

    with pytest.raises(Drained):
        train(model().cuda(), 9, script, **elastic(job, url, min_ranks=2, timeout=600))


def test_sigterm_is_heard_while_the_main_thread_is_inside_backward():
    with serving() as url:
        on_gpu("cuda:2", partial(_terminated_inside_backward, url))
