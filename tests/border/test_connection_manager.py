"""A long-lived process keeps nothing for the peers that it no longer has."""

from support.jobs import run, until
from support.links import End

from hetccl.core.process import this_process


def _dial_locks(job):
    a, b, c = (End("auto", nbytes=0) for _ in range(3))
    for dial in (a.dial(b), a.dial(b), b.dial(a), a.dial(c)):
        dial.result()
    until(lambda: not any(end.connections.dialler._peers for end in (a, b, c)))
    assert a.engine.connected(b.process_id) and a.engine.connected(c.process_id)


def test_a_dial_lock_lasts_only_as_long_as_the_dials():
    run("cpu:1", _dial_locks)


def _choices(job):
    end, linked, kept, forgotten = (End("auto", nbytes=0) for _ in range(4))
    for other in (linked, kept, forgotten):
        end.dial(other).result()
    for other in (kept, forgotten):
        end.monitor(other).link.cut("the test is done with it")
    until(lambda: not any(end.engine.attached(other.process_id) for other in (kept, forgotten)))
    end.connections.forget_closed_links(keep=iter([kept.process_id]))
    assert set(end.connections.choices) == {linked.process_id, kept.process_id}


def test_only_the_choices_of_closed_links_that_are_not_kept_are_forgotten():
    run("cpu:1", _choices)


def _outlives_its_peer(job):
    first, second = job.comm(), job.comm()
    job.meet("created")
    if job.rank == 1:
        return
    process = this_process()
    (peer,) = process.connections.choices
    until(lambda: not process.engine.attached(peer))
    first.close()
    assert list(process.connections.choices) == [peer]
    second.close()
    assert not process.connections.choices


def test_closing_the_last_group_of_a_peer_that_has_exited_forgets_it():
    run("cpu@a,cpu@b", _outlives_its_peer)
