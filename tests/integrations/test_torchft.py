"""torchft's own manager and lighthouse, with hetccl as the process group."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from support import jobs
from support.elastic_jobs import die
from support.replicas import assert_close, batch, in_mid_backward, loss_of, model, weights_of
from support.scripts import free_port
from torchft.coordination import LighthouseServer

from hetccl.integrations.torchft import ProcessGroupHetccl

TIMEOUT = timedelta(seconds=30)


def _member(job, port):
    """Runs until two steps after the newcomer has first contributed."""
    jobs.patch(socket, "gethostname", lambda: "127.0.0.1")  # torchft has its peers dial this.
    if job.rank == 4:
        _lighthouse = LighthouseServer(f"127.0.0.1:{port}", 2, 100, 10, 2000)
        job.signal("serving")
        return job.meet("done", range(1, 4))
    job.await_signal("room" if job.rank == 3 else "serving")
    net = model()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        ProcessGroupHetccl(TIMEOUT),
        net.load_state_dict,
        net.state_dict,
        min_replica_size=2,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://127.0.0.1:{port}",
        replica_id=f"rank{job.rank}",
        hostname="127.0.0.1",
        use_async_quorum=False,
    )
    wrapped, history = torchft.Optimizer(manager, optimizer), {}
    while sum(3 in members for members in history.values()) < 2:
        wrapped.zero_grad()
        step = manager.current_step()
        if job.rank == 0 and sum(len(members) == 3 for members in history.values()) == 2:
            job.signal("room")
            in_mid_backward(net, die)
        loss_of(net, batch(job.rank, step)).backward()
        present = torch.eye(4)[job.rank]
        for tensor in (present, *(parameter.grad for parameter in net.parameters())):
            manager.allreduce(tensor).wait()
        wrapped.step()
        if manager.current_step() > step:
            history[step] = present.nonzero().flatten().tolist()
            job.store.set(f"step {step}", bytes(history[step]))
    job.meet("done", range(1, 4))
    return weights_of(net), [list(job.store.get(f"step {n}")) for n in range(max(history) + 1)]


def test_a_death_and_a_join():
    results = jobs.run("nvidia:2,amd:2,cpu", _member, free_port(), may_die=[0])
    weights, history = results[1]
    assert results[1] == results[2] == results[3] and history[-1] == [1, 2, 3]
    optimizer = torch.optim.SGD((alone := model()).parameters(), lr=0.05)
    for step, members in enumerate(history):
        loss_of(alone, torch.cat([batch(member, step) for member in members])).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(weights, weights_of(alone))
