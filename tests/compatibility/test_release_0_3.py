"""Programs that were written against release 0.3.0 still run, and its files still open."""

import json
from pathlib import Path

import pytest
from support.commands import hetccl_command
from support.elastic_jobs import checked_sum, found, serving
from support.jobs import patch, ranks_of, run
from support.scripts import finish, start

import hetccl
from hetccl.cli import job_client
from hetccl.communicator import group_of
from hetccl.diagnosis import formats
from hetccl.elastic.store.client import StoreClient
from hetccl.elastic.store.membership_store import MembershipStore
from hetccl.islands import peer_info
from hetccl.topology.measured import Measured
from hetccl.training import Capacity, Sampler

RELEASE = Path(__file__).with_name("release-0.3.0")


def stored(name):
    return json.loads((RELEASE / name).read_text())


def test_every_public_name_and_flag_is_there_and_takes_the_same_arguments():
    (outcome,) = finish(start([RELEASE.with_name("public_names.py")]))
    assert outcome.returncode == 0, outcome.stderr
    today = json.loads(outcome.stdout)
    for name, arguments in stored("public-names.json").items():
        assert name in today
        # An argument that was required may have got a default.
        bare = {each: each.partition("=")[0] for each in today[name]}
        today[name] = [bare[each] if bare[each] in arguments else each for each in today[name]]
        by_position = [each for each in arguments if not each.startswith("*")]
        assert today[name][: len(by_position)] == by_position, name
        assert set(arguments) <= set(today[name]), name
        assert all("=" in each or "**" in each for each in {*today[name]} - {*arguments}), name


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster.json"])
def test_a_cluster_description(name):
    ((status, output),) = hetccl_command(f"topo {RELEASE / name} --json")
    assert (status, json.loads(output)) == (0, stored("cluster.json"))


def _costs_of_a_rank(job):
    return dict(group_of(job.comm()).peer_infos[0].costs)["fabric"][1]


def test_the_costs(tmp_path):
    Measured.load(str(RELEASE / "costs.json")).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == stored("costs.json")
    ranks = [rank | {"HETCCL_COSTS": str(RELEASE / "costs.json")} for rank in ranks_of("amd")]
    gbps = stored("costs.json")["vendors"]["amd"]["host0"]["fabric"]["gbps"]
    assert run(ranks, _costs_of_a_rank) == [pytest.approx(gbps * 1e9 / 8)]


def test_diagnosis_records(tmp_path):
    ((status, output),) = hetccl_command(f"diagnose {RELEASE / 'records'} --json")
    verdict = json.loads(output)
    assert (status, verdict["finding"], verdict["ranks"]) == (3, "absent", [2])
    assert "never called collective 2, all_reduce(float32[10], op=sum)" in verdict["summary"]

    # Writing them again gives the same keys, so no field has been dropped or renamed.
    (records,) = formats.load(RELEASE / "records")
    for record in records:
        formats.save(record, tmp_path)
    again = {path.name: json.loads(path.read_text()) for path in tmp_path.iterdir()}
    for record in again.values():
        for rail in record["rails"]:
            assert rail.pop("corrupted") == 0  # Added since.
    assert len(again) == 3 and again == {name: stored(f"records/{name}") for name in again}


def _beside_a_rank_of_that_release(job):
    if job.rank == 1:  # What that release publishes. The rest of its entry has another form.
        patch(peer_info, "publish", lambda _: {"protocol": 3, "version": "0.3.0", "value": []})
    with pytest.raises(
        hetccl.MismatchError, match=r"rank 1 has hetccl 0\.3\.0 .* install the same"
    ):
        job.comm()


def test_a_rank_of_that_release_is_refused_by_name():
    run("cpu:2", _beside_a_rank_of_that_release)


def test_a_samplers_state():
    state, batch = stored("sampler.json").values()
    sampler = Sampler(50, 8, [Capacity()], rank=0, seed=3)
    sampler.load_state_dict(state)
    assert (sampler.step, list(sampler.batch(sampler.step))) == (9, batch)


def filled_store(url):
    store = StoreClient(url, 10)
    store.read({key: value.encode() for key, value in stored("elastic-store.json").items()})
    return store


def _found_and_sum(job, url):
    return checked_sum(found(job, url, timeout=30))


def test_a_new_job_takes_over_the_store_of_one_that_has_ended():
    with serving() as url:
        filled_store(url).close()
        assert run("cpu:2", _found_and_sum, url) == [((0, 1), 0, 0)] * 2


def test_an_elastic_stores_records():
    with serving() as url:
        store = filled_store(url)
        view, heartbeats = MembershipStore(store, "", read_only=True).read()
        store.close()
    assert [info.id for info in view.members] == [0, 1]
    assert view.history[-1].describe() == "member 2 left"
    assert [heartbeats[info.name].status for info in view.members] == ["in", "in"]
    peer_infos = [job_client.peer_info_of(info) for info in view.members]
    assert [(info.vendor, info.host) for info in peer_infos] == [
        ("nvidia", "host0"),
        ("amd", "host1"),
    ]
