"""What the tests of real elastic jobs share: a store, inputs, and faults at an exact point."""

import contextlib
import os
import signal
import threading

import numpy as np

import hetccl
from hetccl.elastic.session import Session
from hetccl.elastic.store.server import Server
from support.jobs import patch, until

TIMEOUT = 100  # So the heartbeat timeout is 10 s, which a loaded machine does not trip.


@contextlib.contextmanager
def serving(port=0):
    with Server("127.0.0.1", port) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield f"tcp://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
            thread.join()


def found(job, url, founders=None, **options):
    """A founder's id is its rank."""
    os.environ.update(RANK=str(job.rank), WORLD_SIZE=str(job.size))
    options = {"initial_ranks": founders or job.size, "timeout": TIMEOUT, **options}
    return hetccl.ElasticGroup(url, **options)


def input_of(member, step, count=1001):
    """Whole numbers, so that a sum is exact in any order."""
    return ((np.arange(count) * (member + 2) + 7 * step) % 1009).astype(np.float32)


def checked_sum(group, count=1001):
    """All-reduces, and checks the sum against those who are said to be in it."""
    x = input_of(group.id, group.steps, count)
    result = group.all_reduce(x)
    assert result.value is x and group.id in result.contributors
    expected = sum(input_of(member, result.step, count) for member in result.contributors)
    np.testing.assert_array_equal(x, expected)
    return result[:3]


def before(task, action, when=lambda member: True):
    """Runs `action` once, as this process is about to do that task of the protocol."""
    choose, pending = Session._next_task, [action]

    def next_task(session, may_drain):
        chosen = choose(session, may_drain)
        if pending and chosen[0] is task and when(session.member):
            pending.pop()()
        return chosen

    patch(Session, "_next_task", next_task)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def session_of(owner):
    """That of an elastic group, a trainer or a replicated job."""
    return getattr(owner, "_group", getattr(owner, "_members", owner))._session


def await_applicants(job, group, count=1):
    """Until every member would admit that many at its next step. Their ids must be their ranks.

    None goes on before all have seen them, since any member may be the one to write the next view.
    """
    session = session_of(group)
    member, members = session.member, group.members

    def applicants():
        with session._heartbeat_thread.changed:
            return sum(
                heartbeat.status == "applying"
                and heartbeat.surveyed
                and heartbeat.view == member.view.key
                for name, heartbeat in member.detector.heartbeats.items()
                if member.detector.is_alive(name)
            )

    until(lambda: applicants() == count)
    job.meet("saw the applicants", members)
