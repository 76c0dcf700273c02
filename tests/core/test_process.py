"""Settings are read for each new group, and the process still has one engine and one pool."""

import logging.handlers
import os
import urllib.request

import psutil
import pytest
from support.definitions import data, reduced
from support.jobs import ranks_of, run
from support.scripts import free_port

from hetccl.communicator import group_of
from hetccl.core.process import this_process
from hetccl.diagnosis import formats


def _checked_sum(comm):
    x = data(comm.rank, 100_000)
    comm.all_reduce(x)
    assert (x == reduced(comm.size, x.size)).all()


def _second_group(job, changes):
    """The first group's process, the second group, and the warnings that making it gave."""
    first = job.comm()
    _checked_sum(first)
    process = this_process()
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("hetccl").addHandler(log)
    os.environ.update(changes)
    second = first.subgroup(range(job.size))
    for comm in (second, first):
        _checked_sum(comm)
    return process, second, [record.getMessage() for record in log.buffer]


def _listening_sockets():
    return sum(each.status == "LISTEN" for each in psutil.Process().net_connections())


def _changed_tuning(job):
    _checked_sum(job.comm())
    sockets = _listening_sockets()
    changes = {
        "NCCL_IB_TIMEOUT": "20",
        "HETCCL_OUTAGE_SECONDS": "3",
        "HETCCL_ISLAND": str(job.rank),
    }
    process, second, warnings = _second_group(job, changes)
    assert this_process() is process and group_of(second).device is process.device
    assert _listening_sockets() == sockets and not warnings
    assert process.connections.dialler.outage_seconds == 3
    assert [island.ranks for island in group_of(second).topology.islands] == [(0,), (1,)]


@pytest.mark.parametrize("layout", ["cpu:2", "nvidia:2"])
def test_a_changed_setting_applies_to_the_next_group_without_a_second_engine(layout):
    run(layout, _changed_tuning)


def _records_from_the_second_group(job, folder):
    process, _, _ = _second_group(job, {"HETCCL_RECORDS": str(folder)})
    assert this_process() is process


def test_records_can_be_turned_on_for_a_later_group(tmp_path):
    run("cpu:2", _records_from_the_second_group, tmp_path)
    (records,) = formats.load(tmp_path)
    assert sorted(record.peer.rank for record in records) == [0, 1]


def _changed_transport(job):
    process, second, warnings = _second_group(job, {"HETCCL_TRANSPORT": "tcp"})
    assert this_process() is not process
    assert [link.transport for link in group_of(second).links.describe().values()] == ["tcp"]
    (warning,) = warnings
    assert warning.startswith("HETCCL_TRANSPORT changed after this process's first group")
    with urllib.request.urlopen(f"http://127.0.0.1:{os.environ['HETCCL_METRICS']}") as page:
        assert b"hetccl_collective_calls_total" in page.read()
    job.meet("described")


def test_a_setting_that_needs_another_engine_is_applied_with_a_warning():
    run([rank | {"HETCCL_METRICS": free_port()} for rank in ranks_of("cpu:2")], _changed_transport)
