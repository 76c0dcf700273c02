"""Discovery, on the sysfs trees of common servers and on stand-ins for the vendors' libraries."""

import ctypes
import json
import re
import subprocess
import threading
from pathlib import Path

import pynvml
import pytest
from support.commands import hetccl_command
from support.jobs import run
from support.sysfs import Sysfs

from hetccl.border import pci
from hetccl.cli import job_client
from hetccl.communicator import group_of
from hetccl.elastic.store import membership_store
from hetccl.elastic.store.client import StoreClient
from hetccl.elastic.store.server import Server
from hetccl.islands import discovery, peer_info
from hetccl.settings import Settings
from hetccl.topology.fleet import Domain, Fleet, Host, Level, LinkSpeed, Nic, Place
from hetccl.topology.labels import from_labels, labels_of
from hetccl.vendors.libraries import acl

NVIDIA = {"vendor": "0x10de", "class": "0x030200"}
AMD = {"vendor": "0x1002", "class": "0x120000"}
ASCEND = {"vendor": "0x19e5", "class": "0x120000"}
CLIQUE = f"nvlink-{'05' * 16}-7"
DESCRIPTION = """
hetccl: 1
levels: [{name: site, gbps: 100}, rack, {name: switch, latency_us: 3}]
hosts:
  - {names: a, site: east, rack: r1, fabric: {gbps: 900}}
  - {names: b, site: west}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    file = tmp_path_factory.mktemp("fabrics") / "libfabrics.so"
    unused = acl.PROTOTYPES.keys() - {"aclInit", "aclrtGetDeviceInfo"}
    source = Path(__file__).with_suffix(".c").with_stem("fabrics").read_text()
    source += "".join(f"long {name}() {{ return 0; }}\n" for name in unused)
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", file]
    subprocess.run(command, input=source, text=True, check=True, timeout=60)
    return str(file)


@pytest.fixture
def env(monkeypatch):
    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    set_all(HETCCL_HOSTID="a", HETCCL_VENDOR="", HETCCL_CLUSTER="", SLURM_TOPOLOGY_ADDR="")
    return set_all


@pytest.fixture
def sysfs(tmp_path, monkeypatch, library, env):
    monkeypatch.setattr(pci, "SYSFS", tmp_path)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(library))
    env(HETCCL_ACL_LIBRARY=library)
    return Sysfs(tmp_path)


def route(root, *hops):
    return "/".join(f"{root + hop:02x}" for hop in (0, *hops))


def dgx_a100(sysfs):
    """Four switches, each with two GPUs and two NICs behind further bridges; and NVSwitches."""
    for switch in range(4):
        root, numa = 0x10 + 0x20 * switch, switch // 2
        for side in range(2):
            hops = [1, 2, *range(3 + 8 * side, 6 + 8 * side)]
            sysfs.device(route(root, *hops, 6 + 8 * side), numa, **NVIDIA)
            nic = sysfs.device(route(root, 1, 2, 20, 21, 22 + side, 24 + side), numa)
            sysfs.port(f"mlx5_{2 * switch + side}", nic, layer="InfiniBand")
    sysfs.device("c0/c1/c2", vendor="0x10de", **{"class": "0x068000"})
    sysfs.device("c0/c3/c4", vendor="0x1a03", **{"class": "0x030000"})


def mi300x(sysfs, hives):
    """A switch for each GPU and its NIC. Nodes 0 and 1 of the driver are the CPUs."""
    for number in range(2):
        sysfs.kfd_node(number, cpu_cores_count=56, location_id=0, domain=0, hive_id=0)
    for gpu, hive in enumerate(hives):
        root = 0x10 * (gpu + 1)
        sysfs.device(route(root, 1, 2, 3, 4), gpu // 4, **AMD)
        sysfs.port(f"bnxt_re{gpu}", sysfs.device(route(root, 1, 2, 5, 6), gpu // 4))
        sysfs.kfd_node(gpu + 2, hive_id=hive, location_id=(root + 4) << 8, domain=0)


def gb200(sysfs):
    """Each GPU and NIC has a root complex of its own, on one of two CPUs."""
    for gpu in range(4):
        sysfs.device(route(0x10 * (gpu + 1), 1, 2), gpu // 2, **NVIDIA)
        sysfs.port(f"mlx5_{gpu}", sysfs.device(route(0x10 * (gpu + 9), 1, 2), gpu // 2))
    sysfs.port("mlx5_4", sysfs.device("f0/f1/f2"), state="1: DOWN")


def atlas(sysfs):
    """NPUs on the CPUs' root ports, an Ethernet NIC, and the maker's own display controller."""
    for npu in range(8):
        sysfs.device(route(0x10 * (npu + 1), 1, 2), npu // 2, **ASCEND)
    sysfs.interface("eth0", sysfs.device("a0/a1/a2", numa=1))
    sysfs.device("b0/b1/b2", vendor="0x19e5", **{"class": "0x030000"})


def distances(device):
    return " ".join(distance.name for distance in device.distances.values())


def domains():
    fleet, devices = discovery.this_host()
    return [domain.name for domain in fleet.hosts[0].path], [device.domain for device in devices]


def test_a_dgx_a100(sysfs):
    dgx_a100(sysfs)
    fleet, devices = discovery.this_host()
    nics = tuple(Nic(f"mlx5_{index}:1", LinkSpeed(400)) for index in range(8))
    assert fleet.hosts[0][:5] == ("a", (), "nvidia", 8, nics)
    assert distances(devices[2]) == "PHB PHB PXB PXB SYS SYS SYS SYS"


def test_an_mi300x_server_is_one_hive(sysfs):
    mi300x(sysfs, [0xABC] * 8)
    fleet, devices = discovery.this_host()
    assert fleet.hosts[0][1:4] == ((Domain("gpu-domain", "xgmi-abc"),), "amd", 8)
    assert fleet.levels == (Level("gpu-domain", fast=True),)
    assert distances(devices[5]) == "SYS SYS SYS SYS PHB PIX PHB PHB"


def test_ranks_of_one_host_can_be_in_different_hives(sysfs, env):
    mi300x(sysfs, [1, 1, 2, 0])
    assert domains() == ([], ["xgmi-1", "xgmi-1", "xgmi-2", ""])
    env(HETCCL_VENDOR="amd")
    place = discovery.place(Settings.from_env(), 2, "0000:34:00.0")
    assert place.path == (Domain("gpu-domain", "xgmi-2"),)
    assert [distance for _, distance in place.distances] == [3, 3, 1, 3]
    assert discovery.place(Settings.from_env(), None, "") == Place()


def test_a_gb200_tray_is_in_its_racks_clique(sysfs, env):
    gb200(sysfs)
    env(FAKE_UUID=5, FAKE_STATE=3)
    assert domains() == ([CLIQUE], [CLIQUE] * 4)
    fleet, devices = discovery.this_host()
    assert len(fleet.hosts[0].nics) == 4 and distances(devices[3]) == "SYS SYS PHB PHB SYS"
    env(FAKE_ODD_BUS=0x22)
    assert domains() == ([], [CLIQUE, CLIQUE[:-1] + "8", CLIQUE, CLIQUE])


@pytest.mark.parametrize("answer", [{"FAKE_STATE": 2}, {"FAKE_UUID": 0}, {"FAKE_ERROR": 3}])
def test_a_fabric_that_is_not_up_is_no_domain(sysfs, env, answer):
    gb200(sysfs)
    env(**{"FAKE_UUID": 5, "FAKE_STATE": 3, **answer})
    assert domains() == ([], [""] * 4)


def test_a_binding_of_nvml_that_is_too_old_finds_no_domain(sysfs, env, monkeypatch):
    gb200(sysfs)
    env(FAKE_UUID=5, FAKE_STATE=3)
    monkeypatch.delattr(pynvml, "c_nvmlGpuFabricInfoV_t")
    assert domains() == ([], [""] * 4)


@pytest.mark.parametrize(
    ("answers", "path"),
    [
        ({}, ["superpod-3"]),
        ({"HCCL_LOGIC_SUPERPOD_ID": 1}, ["superpod-3-1"]),
        ({"FAKE_SERVER": 0x3FF}, []),
        ({"FAKE_ERROR": 1}, []),
        ({"HETCCL_ACL_LIBRARY": "/missing"}, []),
    ],
)
def test_an_atlas_server_and_its_super_pod(sysfs, env, answers, path):
    atlas(sysfs)
    env(FAKE_POD=3, **answers)
    fleet, devices = discovery.this_host()
    assert fleet.hosts[0][2:4] == ("ascend", 8) and domains()[0] == path
    assert [distances(device) for device in devices[:3]] == ["SYS", "SYS", "PHB"]


@pytest.mark.parametrize(
    ("address", "pattern", "path"),
    [
        ("top.leaf.a", "switch.switch.node", [("switch2", "top"), ("switch", "leaf")]),
        ("s[3-4,6]..l.a.org", "switch.switch.switch.node", [("switch3", "s3"), ("switch", "l")]),
        ("b1.a", "block.node", [("block", "b1")]),
        ("a.org", "node", []),
    ],
)
def test_slurms_address(sysfs, env, address, pattern, path):
    env(SLURM_TOPOLOGY_ADDR=address, SLURM_TOPOLOGY_ADDR_PATTERN=pattern)
    assert list(discovery.this_host()[0].hosts[0].path) == path


def _places(job):
    with job.comm() as comm:
        return [peer_info.place for peer_info in group_of(comm).peer_infos]


def test_every_rank_knows_every_ranks_place(tmp_path):
    (file := tmp_path / "cluster.yaml").write_text(DESCRIPTION)
    slurm = {"SLURM_TOPOLOGY_ADDR": "s1.x", "SLURM_TOPOLOGY_ADDR_PATTERN": "switch.node"}
    shared = {"HETCCL_VENDOR": "cpu", "HETCCL_CLUSTER": str(file), **slurm}
    site = Level("site", LinkSpeed(100))
    expected = [
        Place(
            (Domain("site", "east"), Domain("rack", "r1")), (site, Level("rack")), LinkSpeed(900)
        ),
        Place((Domain("site", "west"),), (site,)),
        Place((Domain("switch", "s1"),), (Level("switch", LinkSpeed(None, 3)),)),
    ]
    ranks = [{**shared, "HETCCL_HOSTID": host} for host in ("a", "b.example.org", "c")]
    assert run(ranks, _places) == [expected] * 3


def test_a_view_that_0_2_stored_still_opens(monkeypatch):
    end = ["lo", "127.0.0.1", 40001, 40002, 10.0]
    peer_address = [5, "secret", "a", "a/1/2", "auto", end, [end], [], "there is no RDMA NIC"]
    entry = {"protocol": 2, "version": "0.2.0", "value": [9, "amd", True, "", "a", 0, peer_address]}
    info = ["name", "name", 0, "", json.dumps(entry), 0, False]
    view = ["job", "", [1, 256, False, None, 1], [info], 1, [[0, 0, [[0, "joined"]]]]]
    with Server("127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"tcp://127.0.0.1:{server.server_address[1]}"
        with monkeypatch.context() as as_then:
            as_then.setattr(membership_store, "_VERSION", "2.1")
            as_then.setattr(membership_store.zlib, "compress", bytes)
            membership_store.MembershipStore(StoreClient(url, 10), "").propose(view, ())
        found, _ = job_client.read_elastic(url)
        server.shutdown()
    info = peer_info.parse_peer_info(json.loads(found.members[0].peer_info)["value"])
    assert (info.vendor, info.host, info.place) == ("amd", "a", Place())


def test_topo_shows_this_host(tmp_path):
    mi300x(sysfs := Sysfs(tmp_path), [1, 1])
    host = {"HETCCL_VENDOR": "", "HETCCL_HOSTID": "a"}
    [(status, text)] = hetccl_command("topo", host, prepare=sysfs.use)
    assert status == 0 and "a: 2 amd devices; 2 NICs of 400 Gb/s" in text
    assert text.splitlines()[-1].split() == ["0000:24:00.0", "PHB", "PIX", "xgmi-1"]
    [(_, text)] = hetccl_command("topo --json", host, prepare=sysfs.use)
    assert json.loads(text)["pci"]["0000:14:00.0"] == {"bnxt_re0:1": "PIX", "bnxt_re1:1": "PHB"}
    (file := tmp_path / "a.json").write_text(text)
    (other := tmp_path / "topology.conf").write_text("SwitchName=s1 Nodes=a,b[1-2]")
    assert hetccl_command(f"topo {file} {other}")[0][1].splitlines() == [
        "cluster: 3 hosts, 2 devices",
        "└── switch s1: 3 hosts, 2 devices",
        "    ├── b[1-2]",
        "    └── gpu-domain xgmi-1: 1 host, 2 devices; fast",
        "        └── a: 2 amd devices; 2 NICs of 400 Gb/s",
    ]


def test_labels_fit_rays_syntax_and_give_the_place_back(tmp_path):
    (file := tmp_path / "cluster.yaml").write_text(DESCRIPTION)
    [(status, text)] = hetccl_command(f"topo --labels {file}", {"HETCCL_HOSTID": "a"})
    labels = dict(pair.split("=") for pair in text.strip().split(","))
    assert status == 0 and labels["ray.io/gpu-domain"] == "east.r1"
    assert from_labels(labels).hosts[0][:3] == ("a", (("site", "east"), ("rack", "r1")), "cpu")
    fleet, values = Fleet((Level("pod", fast=True), Level("rack")), ()), set()
    for name in ("a:b", "a+b", "a-b", "_", "x" * 70, "x" * 71):
        labels = labels_of(fleet, Host("n", (Domain("pod", name), Domain("rack", "r"))))
        assert labels["ray.io/gpu-domain"] == labels["hetccl/fast.1.pod"]
        assert re.fullmatch(r"[a-z0-9]([\w.-]{0,61}[a-z0-9])?", labels["ray.io/gpu-domain"])
        values.add(labels["ray.io/gpu-domain"])
    assert len(values) == 6


def test_a_binding_of_nvml_that_takes_the_uuid_for_text(sysfs, env, monkeypatch):
    class AsInRelease12(pynvml._PrintableStructure):
        _fields_ = tuple(
            (name, ctypes.c_char * 16 if name == "clusterUuid" else kind)
            for name, kind in pynvml.c_nvmlGpuFabricInfoV_t._fields_
        )

        def __init__(self):
            super().__init__(version=pynvml.nvmlGpuFabricInfo_v2)

    gb200(sysfs)
    env(FAKE_UUID=5, FAKE_STATE=3)
    monkeypatch.setattr(pynvml, "c_nvmlGpuFabricInfoV_t", AsInRelease12)
    assert domains() == ([CLIQUE], [CLIQUE] * 4)


def test_a_fault_in_discovery_is_only_a_warning(sysfs, env, monkeypatch, caplog):
    gb200(sysfs)
    env(FAKE_UUID=5, FAKE_STATE=3)
    monkeypatch.setattr(pynvml, "c_nvmlGpuFabricInfoV_t", None)
    assert domains() == ([], [""] * 4) and "cannot find the device's fast domain" in caplog.text
