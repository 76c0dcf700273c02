"""The user's loop does under `replicate` what it does in one process on all ranks' data."""

import contextlib
import copy

import pytest
import torch
from support import jobs
from support.jobs import patch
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
    train,
    weights_of,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import hetccl
from hetccl.elastic.view_communicator import ViewCommunicator

RANKS = range(3)


def _gradients(net):
    return [None if p.grad is None else p.grad.flatten().tolist() for p in net.parameters()]


def _assert_same_gradients(net, alone, rtol=1e-9):
    for got, want in zip(_gradients(net), _gradients(alone), strict=True):
        assert (got is None) == (want is None)
        assert_close(got or [], want or [], rtol)


@contextlib.contextmanager
def _replicated(options, net, **more):
    """Gives the job, the optimizer, and a copy of the model that knows nothing of either."""
    optimizer, _ = optimize(net)
    alone = copy.deepcopy(net)
    with hetccl.replicate(net, optimizer, bucket_cap_mb=SMALL_BUCKETS, **options, **more) as job:
        alone.load_state_dict(net.state_dict())
        yield job, optimizer, alone


def clipping_and_a_scheduler(rank, options):
    weights, history = train(model(rank), 4, **options)
    assert history == dict.fromkeys(range(4), (0, 1, 2))
    assert_equals_replay(weights, history)


def buckets_go_while_backward_runs(rank, options):
    started, seen = [], []
    start = ViewCommunicator.start_all_reduce
    patch(ViewCommunicator, "start_all_reduce", lambda *a: started.append(1) or start(*a))
    with _replicated(options, net := model()):
        for step in range(3):
            started.clear()
            in_mid_backward(net, lambda: seen.append(len(started)))
            loss_of(net, batch(rank, step)).backward()
    patch(ViewCommunicator, "start_all_reduce", start)
    assert 0 < seen[-1] < len(started)


def accumulation_with_and_without_no_sync(rank, options):
    with _replicated(options, net := model()) as (job, optimizer, alone):
        for context in (job.no_sync, contextlib.nullcontext):
            with context():
                loss_of(net, batch(rank, 0)).backward()
            loss_of(net, batch(rank, 1)).backward()
            for step in range(2):
                loss_of(alone, torch.cat([batch(r, step) for r in RANKS])).backward()
            _assert_same_gradients(net, alone)
            optimizer.zero_grad(set_to_none=False)
            alone.zero_grad()


def weights_by_samples(rank, options):
    def rows(member, step, part):
        return (2 + 3 * member + step + part) % 5  # Some have none.

    with _replicated(options, net := model()) as (job, optimizer, alone):
        for step in range(3):
            for part, context in enumerate((job.no_sync, contextlib.nullcontext)):
                count = rows(rank, step, part)
                with context():
                    x = batch(rank, 2 * step + part, max(count, 1))
                    job.weigh(loss_of(net, x), count).backward()
            parts = [batch(r, 2 * step + p, rows(r, step, p)) for r in RANKS for p in range(2)]
            loss_of(alone, torch.cat(parts)).backward()
            _assert_same_gradients(net, alone)
            optimizer.zero_grad()
            alone.zero_grad()


def float16_with_large_weights(rank, options):
    with _replicated(options, net := model().half()) as (job, _, alone):
        job.weigh(loss_of(net, batch(rank, 0).half()) * 100, 30_000).backward()
        (loss_of(alone.double(), torch.cat([batch(r, 0) for r in RANKS])) * 100).backward()
        for got, want in zip(net.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(got.grad.double(), want.grad, rtol=0.02, atol=0.1)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.never, self.heads = model(1), nn.ModuleList(model(2 + n) for n in range(3))
        self.table = nn.Embedding(4, 2, sparse=True)  # Also of another type than the rest.

    def loss(self, rank, step):
        rows = self.table(torch.tensor([rank, 3]))
        return loss_of(self.heads[rank * step % 3], batch(rank, step)) + rows.square().sum()


def unused_and_sparse_parameters(rank, options):
    with _replicated(options, net := Branches()) as (_, optimizer, alone):
        alone.table.sparse = False
        for step in range(3):
            net.loss(rank, step).backward()
            (sum(alone.loss(r, step) for r in RANKS) / 3).backward()
            _assert_same_gradients(net, alone, rtol=1e-6)
            optimizer.zero_grad()
            alone.zero_grad()


def reentrant_checkpoints_that_share_a_layer(rank, options):
    def loss(net, x, run):
        x = x.requires_grad_()
        return run(lambda x: loss_of(net, x), x) + run(lambda x: loss_of(net, 2 * x), x)

    with _replicated(options, net := model()) as (_, optimizer, alone):
        for step in range(3):
            loss(net, batch(rank, step), lambda *a: checkpoint(*a, use_reentrant=True)).backward()
            loss(alone, torch.cat([batch(r, step) for r in RANKS]), lambda f, x: f(x)).backward()
            _assert_same_gradients(net, alone)
            optimizer.zero_grad()
            alone.zero_grad()


def a_backward_that_raises_and_is_run_again(rank, options):
    def fail():
        raise torch.OutOfMemoryError

    with _replicated(options, net := model()) as (job, optimizer, alone):
        if rank == 1:
            in_mid_backward(net, fail)
            with pytest.raises(torch.OutOfMemoryError):
                job.weigh(loss_of(net, batch(7, 7)), 3).backward()
            optimizer.zero_grad()
        job.weigh(loss_of(net, batch(9, 9)), 50)  # It never reaches the gradient.
        job.weigh(loss_of(net, batch(rank, 0)), 3).backward()
        loss_of(alone, torch.cat([batch(r, 0) for r in RANKS])).backward()
        _assert_same_gradients(net, alone)


def _double(parameter):
    parameter.grad *= 2


def a_mean_over_nothing_and_a_hook_of_the_users(rank, options):
    with _replicated(options, net := model()) as (job, _, alone):
        for parameter in net.parameters():
            parameter.register_post_accumulate_grad_hook(_double)
        count = 3 if rank else 0
        job.weigh(loss_of(net, batch(rank, 0)) * count / count, count).backward()
        (2 * loss_of(alone, torch.cat([batch(1, 0), batch(2, 0)]))).backward()
        _assert_same_gradients(net, alone)


def the_oldest_members_learning_rate_holds(rank, options):
    with _replicated(options, net := model()) as (_, optimizer, _):
        optimizer.param_groups[0]["lr"] = 0.5 + rank
        loss_of(net, batch(rank, 0)).backward()
        assert optimizer.param_groups[0]["lr"] == 0.5


def a_grad_scaler_skips_on_all(rank, options):
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    with _replicated(options, net := model(), state={"scaler": scaler}) as (job, optimizer, alone):
        for step in range(2):
            overflow = float("inf") if (rank, step) == (2, 0) else 1
            scaler.scale(job.weigh(loss_of(net, batch(rank, step)) * overflow, 3)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert (job.steps, scaler.get_scale()) == (1, 4)
    loss_of(alone, torch.cat([batch(r, 1) for r in RANKS])).backward()
    optimizer, _ = optimize(alone)
    optimizer.step()
    assert_close(weights_of(net), weights_of(alone))


def torch_compile(rank, options):
    with _replicated(options, net := model()) as (_, _, alone):
        compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
        torch.compile(lambda x: loss_of(compiled, x).backward(), backend="eager")(batch(rank, 0))
        loss_of(alone, torch.cat([batch(r, 0) for r in RANKS])).backward()
        _assert_same_gradients(net, alone)


def buffers_are_the_oldest_members(rank, options):
    with _replicated(options, net := nn.Sequential(model(), nn.BatchNorm1d(1).double())) as (
        *_,
        alone,
    ):
        for step in range(2):
            loss_of(net, batch(rank, step)).backward()
            alone(batch(0, step))
    torch.testing.assert_close(net.state_dict(), alone.state_dict(), rtol=0, atol=0)


def drift_is_repaired_on_schedule(rank, options):
    with _replicated(options, net := model(), resync_every=2) as (job, optimizer, _):
        states = []
        while job.steps < 3:
            for loss in [loss_of(net, batch(rank, job.steps + part)) for part in range(2)]:
                loss.backward()  # The second needs the weights that the first has repaired.
            optimizer.step()
            optimizer.zero_grad()
            if job.steps == 1 and rank:  # As another vendor's optimizer would round.
                net[0].weight.data[rank, 0] += 1e-12
                optimizer.state[net[2].bias]["momentum_buffer"][rank] += 1e-12
            momenta = [state["momentum_buffer"].tolist() for state in optimizer.state.values()]
            states.append((weights_of(net), sorted(map(str, momenta))))
    return states[1:]


CHECKS = [
    clipping_and_a_scheduler,
    buckets_go_while_backward_runs,
    accumulation_with_and_without_no_sync,
    weights_by_samples,
    float16_with_large_weights,
    unused_and_sparse_parameters,
    reentrant_checkpoints_that_share_a_layer,
    a_backward_that_raises_and_is_run_again,
    a_mean_over_nothing_and_a_hook_of_the_users,
    the_oldest_members_learning_rate_holds,
    a_grad_scaler_skips_on_all,
    torch_compile,
    buffers_are_the_oldest_members,
    drift_is_repaired_on_schedule,
]


def _all_checks(job, url):
    if url is None:
        job.init_torch()
    for check in CHECKS:
        result = check(job.rank, elastic(job, f"{url}/{check.__name__}") if url else {})
    return result


@pytest.mark.parametrize("kind", ["fixed", "elastic"])
def test_it_works_as_under_ddp(url, kind):
    results = jobs.run("nvidia:2,amd:1", _all_checks, url if kind == "elastic" else None)
    drifted, repaired = zip(*results, strict=True)
    assert drifted[0] != drifted[1] and repaired[0] == repaired[1] == repaired[2]


def _over_gloo(job):
    job.init_torch(backend="gloo")
    assert_equals_replay(*train(model(job.rank), 2))


def test_the_default_group_may_be_another_backends():
    jobs.run("cpu:2", _over_gloo)


def _refusals(job):
    net = model()
    optimizer, _ = optimize(net)

    def refused(message, error=hetccl.UsageError, net=net, optimizer=optimizer, **options):
        with pytest.raises(error, match=message):
            hetccl.replicate(net, optimizer, **options)

    refused("init_process_group.*or give a `store`")
    job.init_torch()
    refused("min_ranks is for an elastic job", min_ranks=2)
    refused("no argument min_rank;", min_rank=2)
    refused("save_every needs a folder", save_every=2)
    refused("resync_every is 0", resync_every=0)
    refused("name a writable folder", checkpoint="/dev/null/x")
    refused("has a name that replicate uses", state={"model": net})
    refused("parameter that the model lacks", optimizer=optimize(model())[0])
    refused("without that wrapper", net=nn.parallel.DistributedDataParallel(model()))
    other = model(hidden=7 + job.rank)
    message = r"rank 1 differs.*model\.0\.bias as float64\[7\].*model\.0\.bias as float64\[8\]"
    refused(message, hetccl.MismatchError, other, optimize(other)[0])

    net[0].bias.requires_grad_(False)
    hetccl.replicate(net, optimizer)
    net[0].bias.requires_grad_(True)
    for message in (r"0\.bias was frozen", "the job has ended"):
        with pytest.raises(hetccl.UsageError, match=message):
            loss_of(net, batch(0, 0)).backward()


def test_bad_input_is_refused_with_the_fix():
    jobs.run("cpu:2", _refusals)
