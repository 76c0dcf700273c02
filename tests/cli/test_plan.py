"""`hetccl plan`, and the costs that it and the library plan by."""

import json

import pytest
import scale
from support.commands import hetccl_command
from support.jobs import ranks_of, run
from typer.testing import CliRunner

from hetccl.cli.main import app
from hetccl.communicator import group_of
from hetccl.engine.errors import UsageError
from hetccl.islands import peer_info
from hetccl.topology.fleet import Place
from hetccl.topology.measured import Measured


def plan(*words):
    return CliRunner().invoke(app, ["plan", *words], catch_exceptions=False).output


def cases(*words):
    document = json.loads(plan(*words, "--json"))
    assert document["simulated"] is True
    return document["cases"]


def test_it_explains_a_collective_and_says_that_it_is_simulated():
    text = plan("three-vendors", "--size", "64M", "--timeline")
    assert text.startswith("SIMULATED, not measured: all_reduce of 64 MiB on 48 ranks")
    for words in ("Algorithm:", "Bottleneck:", "reduce inside", "flat ring", "lower bound", "|#"):
        assert words in text
    (uplink, *_) = (line for line in text.splitlines() if line.startswith("uplink of site west"))
    assert uplink.split()[4:] == ["1", "x", "800", "Gb/s", *["64", "MiB"] * 3]


@pytest.mark.parametrize(("compress", "part"), [("bf16", 1 / 2), ("int8", 132 / 512)])
def test_compression_shortens_what_crosses_and_its_time(compress, part):
    (exact,), (rounded,) = cases("two-sites"), cases("two-sites", "--compress", compress)
    assert rounded["seconds"] == pytest.approx(part * exact["seconds"], rel=0.1)
    assert rounded["links"][-1]["sent"] == pytest.approx(part * exact["links"][-1]["sent"], 0.01)


def test_it_says_what_limits_a_collective_and_what_would_help():
    slow = plan("two-sites")
    assert "each island reduces half of the array" in slow and "|#" not in slow
    assert "What would help: a faster uplink, or sending less: try --compress int8" in slow
    assert "What would help: fewer and larger calls" in plan("h100-mi300x", "--size", "1K")


def test_a_rail_that_is_down_carries_nothing_and_costs_time():
    before, after = cases("h100-mi300x", "--down", "mlx5_[0-3]")
    assert after["case"] == "with mlx5_[0-3] down"
    assert after["seconds"] > 1.5 * before["seconds"]
    assert after["lower_bound_seconds"] == pytest.approx(2 * before["lower_bound_seconds"])
    rails = [(link["count"], link["gbps"], link["sent"] > 0) for link in after["links"]]
    assert rails == [(16, 400, True), (16, 0, False)] * 2


@pytest.mark.parametrize(("nic", "lost"), [("mlx5_0:1", [1, 1]), ("a:mlx5_0:1", [1])])
def test_a_port_is_taken_down_by_the_name_that_discovery_gives_it(tmp_path, nic, lost):
    rest = "devices: 2, nics: [{names: 'mlx5_[0-1]:1', gbps: 100}]"
    hosts = f"[{{name: a, vendor: amd, {rest}}}, {{name: b, vendor: nvidia, {rest}}}]"
    (path := tmp_path / "found.yaml").write_text(f"hetccl: 1\nhosts: {hosts}")
    _, after = cases(str(path), "--size", "1M", "--down", nic)
    assert [link["count"] for link in after["links"] if not link["gbps"]] == lost


def test_a_rack_is_added_and_packed_beats_scattered():
    assert [case["ranks"] for case in cases("nvl72", "--add", "rack")[:2]] == [576, 648]
    _, packed, scattered = cases("nvl72")
    assert packed["case"] == "16 hosts packed in 1 of 8 racks" and packed["links"][0]["sent"] == 0
    assert scattered["case"] == "16 hosts scattered in 8 of 8 racks"
    assert scattered["seconds"] > 2 * packed["seconds"]


def test_a_placed_group_takes_neither_the_root_nor_the_nics_that_are_down():
    words = "nvl72 --collective broadcast --root 100 --down mlx5_0 --size 1M"
    assert cases(*words.split())[-1]["case"] == "16 hosts scattered in 8 of 8 racks, no NIC down"


def test_hosts_without_devices_are_refused(tmp_path):
    (path := tmp_path / "none.yaml").write_text("hetccl: 1\nhosts: [{names: a, devices: 0}]")
    with pytest.raises(UsageError, match="no hosts with devices"):
        plan(str(path))


@pytest.mark.parametrize(
    ("name", "fix"), [("absent/costs", "in another folder"), ("", "of a file")]
)
def test_costs_that_could_not_be_saved_are_not_measured(tmp_path, name, fix):
    words = ["bench", "--save-costs", str(tmp_path / name)]
    with pytest.raises(UsageError, match=f"give --save-costs .* {fix}"):
        CliRunner().invoke(app, words, catch_exceptions=False)


def test_a_sample_serves_as_a_file_unless_there_is_one_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert CliRunner().invoke(app, ["topo", "nvl72"]).output.startswith("cluster: 144 hosts")
    (tmp_path / "nvl72").write_text("n1")
    assert CliRunner().invoke(app, ["topo", "nvl72"]).output.startswith("cluster: 1 host")


def test_sixteen_thousand_ranks_are_folded(tmp_path):
    (path := tmp_path / "large.json").write_text(scale.description(256))
    (case,) = cases(str(path), "--collective", "all_gather")
    assert (case["ranks"], case["islands"], case["folded"]) == (16384, 8, True)
    assert case["seconds"] > case["lower_bound_seconds"] > 0


def test_each_island_sends_an_all_to_all_its_half():
    (case,) = cases("three-vendors", "--collective", "all_to_all", "--size", "48K")
    assert case["links"][-1]["sent"] == 16 * 32 * 1024


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("nvl72 --down eth7", "names no NIC .* like gb001:mlx5_0"),
        ("h100-mi300x --down h100-[1-4]:mlx5_[0-7]", "cuts off the nvidia island"),
        ("nvl72 --add pod", "no level 'pod'"),
        ("nvl72 --add rack=r9", "names no rack"),
        ("nvl72 --collective barrier", "use one of all_reduce"),
        ("nvl72 --collective reduce --root 576", "ranks are 0 to 575"),
        ("nvl72 --size 0", "at least 4"),
        ("h100-mi300x --group 2", "fast: true"),
        ("nvl72 --costs nowhere.json", "nowhere.json.*--save-costs"),
    ],
)
def test_mistakes_are_named(words, complaint):
    with pytest.raises(UsageError, match=complaint):
        plan(*words.split())


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"version": 2, "vendors": {}}', "version 2"),
        ('{"version": 1}', "no 'vendors'"),
        ('{"version": 1, "vendors": {"amd": {"h": {"bus": {"gbps": 0, "latency_us": 1}}}}}', "bus"),
        ("null", "cannot read"),
    ],
)
def test_bad_costs_are_refused(tmp_path, text, complaint):
    (path := tmp_path / "costs.json").write_text(text)
    with pytest.raises(UsageError, match=complaint):
        Measured.load(str(path))


def test_measured_costs_replace_described_ones(tmp_path):
    figures = {f"nic mlx5_{n}": {"gbps": 40, "latency_us": 3} for n in range(8)}
    text = json.dumps({"version": 1, "vendors": {"amd": {"elsewhere": figures}}}, indent=1)
    (path := tmp_path / "costs.json").write_text(text, "utf-8-sig", newline="\r\n")
    (case,) = cases("h100-mi300x", "--costs", str(path))
    assert [link["gbps"] for link in case["links"]] == pytest.approx([400, 40])
    assert case["bottleneck"].startswith("island 1, amd: its NICs")


def _planned_by(job):
    return [(island.rate, island.costs) for island in group_of(job.comm()).topology.islands]


def test_every_rank_plans_by_what_bench_measured_even_if_it_lacks_the_file(tmp_path):
    path = tmp_path / "costs.json"
    arguments = f"bench --vendors nvidia:2,amd:1 --save-costs {path}"
    ((status, output),) = hetccl_command(arguments, {"HETCCL_COSTS": str(path)})
    assert status == 0 and "emulated" in output
    figures = Measured.load(str(path)).of("nvidia", "")
    ranks = ranks_of("nvidia:2,amd:1")
    ranks[0]["HETCCL_COSTS"] = ranks[1]["HETCCL_COSTS"] = str(path)
    first, *others = run(ranks, _planned_by)
    assert others == [first] * 2
    rate, costs = first[0]
    assert rate == pytest.approx(figures["nic lo"].rate)
    assert costs == (figures["fabric"], figures["bus"], figures["nic lo"].latency)


def test_a_large_groups_peer_infos_arrive_whole_in_a_fraction_of_their_size():
    peer_infos = scale.peer_infos(256)
    gathered, own, _ = scale.store_traffic(peer_infos)
    assert gathered == json.loads(text := json.dumps(peer_infos))
    assert own < len(text) / 2
    assert len(peer_info.form_topology(peer_info.read_peer_infos(gathered)).islands) == 8


def test_the_border_ranks_are_those_whose_peer_infos_put_them_nearest_the_ports():
    peer_infos = peer_info.read_peer_infos(json.loads(json.dumps(scale.peer_infos(64))))
    ports = tuple(info.address.ports[0] for info in peer_infos[:2])
    for rank, info in enumerate(peer_infos[:8]):
        distances = tuple((port.nic, 1 if rank == 3 + 3 * n else 3) for n, port in enumerate(ports))
        peer_address = info.address._replace(ports=ports)
        peer_infos[rank] = info._replace(address=peer_address, place=Place(distances=distances))
    assert peer_info.form_topology(peer_infos).islands[0].border == (3, 6)


def test_the_gradients_of_a_70b_model_take_as_long_as_their_size_implies():
    small, large = (cases("h100-mi300x", "--size", size)[0]["seconds"] for size in ("4G", "280G"))
    assert large == pytest.approx(70 * small, rel=0.03)
