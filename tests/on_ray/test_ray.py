"""On a real Ray cluster of several nodes, whose devices are emulated. The tests share it."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import offline
import pytest
import ranks

from hetccl import DeadlineError
from hetccl.topology.fleet import Domain, Fleet, Host, Level
from hetccl.topology.labels import labels_of
from hetccl.topology.placement import Group, place

RACKS = {"r1": ("nvidia", "123"), "r2": ("nvidia", "456"), "r3": ("ascend", "78")}
FLEET = Fleet(
    (Level("site"), Level("rack", fast=True)),
    tuple(
        Host(f"n{number}", (Domain("site", "east"), Domain("rack", rack)), vendor, 1)
        for rack, (vendor, numbers) in RACKS.items()
        for number in numbers
    ),
)
GROUPS = [Group(2, "nvidia", {"rack": "STRICT_PACK"}), Group(1, "ascend")]
EMULATED = {"HETCCL_EMULATE": "1"}


def test_ray_is_refused_outside_the_tests_namespace(tmp_path):
    with pytest.raises(RuntimeError, match="refusing to start Ray"):
        offline.require_isolation(tmp_path)


@pytest.fixture(scope="module")
def nodes():
    if os.geteuid() and not os.environ.get("CI"):
        pytest.skip("making network namespaces needs root")
    devices = {"nvidia": {"num_gpus": 1}, "ascend": {"resources": {"NPU": 1}}}
    arguments = {
        host.name: {"num_cpus": 0, "labels": labels_of(FLEET, host), **devices[host.vendor]}
        for host in FLEET.hosts
    }
    with offline.ray_cluster(arguments) as control:
        yield control


def until(condition, seconds=100):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


@pytest.fixture
def on_ray(nodes):
    import hetccl.ray

    until(lambda: hetccl.ray.cluster() == FLEET)
    return hetccl.ray


def test_a_placement_becomes_placement_groups(on_ray):
    import ray

    placement = place(on_ray.cluster(), GROUPS)
    groups = on_ray.placement_groups(placement)
    labels = {node["NodeID"]: node["Labels"] for node in ray.nodes()}
    bundles = [ray.util.placement_group_table(group)["bundles_to_node_id"] for group in groups]
    found = [labels[nodes[index]] for nodes in bundles for index in range(len(nodes))]
    assert [node["hetccl/host"] for node in found] == ["n1", "n2", "n7"]
    assert [node["ray.io/gpu-domain"] for node in found] == ["east.r1", "east.r1", "east.r3"]
    until(lambda: len(on_ray.cluster().hosts) == 5)
    with pytest.raises(DeadlineError, match=r"did not reserve n\[1-2,7\] in 0.5 s"):
        on_ray.placement_groups(placement, timeout=0.5)
    for group in groups:
        ray.util.remove_placement_group(group)


def test_an_error_in_a_rank_ends_the_job_and_frees_its_nodes(on_ray):
    with pytest.raises(KeyError, match="a bug"):
        on_ray.run(ranks.fail, place(FLEET, Group(2)))
    until(lambda: on_ray.cluster() == FLEET)


@pytest.mark.parametrize("hides", [True, False])
def test_each_rank_gets_its_own_device(on_ray, nodes, monkeypatch, hides):
    if not hides:
        monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
    wide = Fleet((), (Host("wide", (), "nvidia", 2),))
    nodes.add("wide", num_cpus=0, num_gpus=2, labels=labels_of(wide, wide.hosts[0]))
    try:
        until(lambda: any(host.name == "wide" for host in on_ray.cluster().hosts))
        seen = on_ray.run(ranks.device, place(wide, Group(1)), env=EMULATED).values()
    finally:
        nodes.kill("wide")
    assert set(seen) == ({("0", "0"), ("1", "0")} if hides else {(None, "0"), (None, "1")})


@contextlib.contextmanager
def running(on_ray, folder, placement, **options):
    """The job, and a function that waits until just the hosts with these numbers are in it."""

    def await_members(numbers):
        (folder / numbers).unlink(missing_ok=True)
        until(lambda: (folder / numbers).exists() or (job.done() and job.result()))

    with ThreadPoolExecutor(1) as pool:
        work = partial(ranks.work, folder)
        job = pool.submit(on_ray.run, work, placement, env=EMULATED, **options)
        try:
            yield job, await_members
        finally:
            (folder / "stop").touch()


def test_a_group_with_no_spare_waits_for_its_node(on_ray, nodes, tmp_path, caplog):
    with running(on_ray, tmp_path, place(FLEET, Group(2, "ascend"))) as (job, await_members):
        await_members("78")
        nodes.kill("n8")
        await_members("7")
        until(lambda: "group 0 waits, since rack r3 has no free host" in caplog.text)
        nodes.restart("n8")
        await_members("78")
    assert [result[:2] for result in job.result().values()] == [(7, 0), (8, 2)]


def test_a_spare_from_the_same_rack_joins_and_then_the_group_moves(on_ray, nodes, tmp_path):
    placement = place(on_ray.cluster(), GROUPS, spares=1)
    with running(on_ray, tmp_path, placement, move=True) as (job, await_members):
        await_members("127")
        until(lambda: [host.name for host in on_ray.cluster().hosts] == ["n4", "n5", "n6"])
        nodes.kill("n2")
        await_members("137")
        nodes.kill("n3")
        await_members("457")
    hosts, ids, totals = zip(*job.result().values(), strict=True)
    assert list(job.result()) == [0, 1, 2] and hosts == (4, 5, 7)
    # The job never started again: a founder is still in it, and all have its whole history.
    assert sorted(ids) == [2, 4, 5] and len(set(totals)) == 1
    assert not list(tmp_path.glob("*[68]*"))
