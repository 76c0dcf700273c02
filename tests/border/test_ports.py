"""Which RDMA ports are used and how, on made-up hosts. tests/rdma has the real verbs."""

import asyncio
import ctypes
import errno
import os
import sys
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
from support.sysfs import LINK_LOCAL, ROCE_GIDS, Sysfs

from hetccl.border import pci
from hetccl.border.border_ranks import NicAccess, choose_border
from hetccl.border.rdma import hcas, probes
from hetccl.border.rdma.config import RdmaConfig
from hetccl.border.rdma.ports import TEST_BYTES, DeviceMemory, Unusable
from hetccl.border.rdma.selection import Rdma
from hetccl.engine.errors import UsageError, VendorError

GPU = "0000:04:00.0"
DEVICE_ADDRESS = 4096
INFINIBAND = {"layer": "InfiniBand", "gids": [(LINK_LOCAL, "IB/RoCE v1")]}


class FakePort:
    lid, mtu, needs_gid, has_windows = 7, 4096, False, True
    refuses = ()

    loses_writes = False

    def __init__(self, device, number):
        self.exposed, self.device_memory = [], b""

    def forget_memory(self, address):
        self.exposed = [each for each in self.exposed if each[0] != address]

    def register_memory(self, address, nbytes, pages, dma_buf, remote_access, on_device, relaxed):
        if on_device and ("dma-buf" if dma_buf >= 0 else "peer memory") in self.refuses:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        if address in self.refuses:
            raise OSError(errno.EFAULT, "Bad address")
        assert relaxed
        if on_device or nbytes != TEST_BYTES:
            self.exposed.append((address, pages, dma_buf >= 0, remote_access))


class FakeProbe:
    """It writes to and from the device's memory, which is at `DEVICE_ADDRESS`."""

    name = (1, 2)

    def __init__(self, port):
        self.port = port

    def connect(self, path, name):
        pass

    def admit(self, address, nbytes):
        return 0

    def write(self, src, nbytes, dst, key, times, seconds):
        if dst == DEVICE_ADDRESS:
            self.port.device_memory = ctypes.string_at(src, nbytes)
        elif not self.port.loses_writes:
            ctypes.memmove(dst, self.port.device_memory, nbytes)


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(pci, "SYSFS", tmp_path)
    remote_access = {name: name for name in ("nobody", "windows", "key")}
    fake = SimpleNamespace(
        Port=FakePort,
        Probe=FakeProbe,
        Path=dict,
        RemoteAccess=remote_access,
        Bounce=lambda *_: None,
    )
    monkeypatch.setitem(sys.modules, "hetccl.engine._verbs", fake)
    return Sysfs(tmp_path)


@pytest.fixture
def server(host):
    host.device("00/01/02/03/04")
    host.port("mlx5_0", host.device("00/01/02/05/06"))
    host.port("mlx5_1", host.device("00/01/02/07/08/09/0a"))
    host.port("mlx5_2", host.device("40/41/42"))
    host.port("mlx5_10", host.device("80/81/82", numa=1))
    host.port("virtual")
    return host


def opened(bus_id="", transport="auto", **variables):
    rdma = Rdma(transport, variables)
    rdma.open(bus_id)
    return rdma


def test_distances_have_nccls_names(server):
    rdma = opened(GPU.upper())
    assert {hca.device: rdma.distance(hca).name for hca in rdma.found} == {
        "mlx5_0": "PIX",
        "mlx5_1": "PXB",
        "mlx5_2": "PHB",
        "mlx5_10": "SYS",
        "virtual": "SYS",
    }


@pytest.mark.parametrize(
    ("bus_id", "variables", "devices"),
    [
        (GPU, {}, "mlx5_0 (mlx5_1)"),
        (GPU, {"NCCL_IB_HCA": "^mlx5_0"}, "mlx5_1 (mlx5_2)"),
        (GPU, {"HETCCL_IB_HCA": "mlx5_1", "NCCL_IB_HCA": "mlx5_0"}, "mlx5_1 mlx5_10"),
        (GPU, {"HETCCL_IB_HCA": "=mlx5_1:1,mlx5_2:2"}, "mlx5_1"),
        (GPU, {"NCCL_IB_DISABLE": "1"}, ""),
        ("", {"NCCL_IB_HCA": "mlx5"}, "mlx5_0 mlx5_1 mlx5_10 mlx5_2"),
    ],
)
def test_a_rank_takes_its_nearest_ports_and_a_spare_unless_told(server, bus_id, variables, devices):
    rdma = opened(bus_id, **variables)
    taken = [f"({p.hca.device})" if p.is_spare else p.hca.device for p in rdma.ports.values()]
    assert taken == devices.split()
    assert not rdma.problems


def test_a_port_gets_one_border_rank_however_fast(server):
    port_infos = [port.info for port in opened(NCCL_IB_HCA="=mlx5_0,mlx5_1,mlx5_2").ports.values()]
    nics = [
        [NicAccess(port_info.nic, port_info.gbps, port_info.ranks_to_saturate)]
        for port_info in port_infos
        for _ in range(2)
    ]
    border = choose_border(dict.fromkeys(range(6), "a"), dict(enumerate(nics)))
    assert border == dict.fromkeys((0, 2, 4), 400e9 / 8)


@pytest.mark.parametrize(
    ("interface", "setting", "queue_pairs"),
    [("eth0", "", 1), ("eth0", "4", 4), ("bond0", "", 2), ("bond0.7", "", 2), ("bond0", "1", 1)],
)
def test_a_port_wants_a_queue_pair_for_each_member_of_its_bond(
    host, interface, setting, queue_pairs
):
    host.port("mlx5_0")
    interfaces = host.root / "class/infiniband/mlx5_0/ports/1/gid_attrs/ndevs"
    interfaces.mkdir()
    for slot in range(len(ROCE_GIDS)):
        (interfaces / str(slot)).write_text(f"{interface}\n")
    net = host.root / "class/net"
    for folder in ("eth0", "bond0/bonding", "bond0.7"):
        (net / folder).mkdir(parents=True)
    (net / "bond0/bonding/slaves").write_text("eth1 eth2\n")
    (net / "bond0.7/lower_bond0").symlink_to(net / "bond0")
    variables = {"NCCL_IB_QPS_PER_CONNECTION": setting} if setting else {}
    assert opened(**variables).ports["mlx5_0:1"].info.queue_pairs == queue_pairs


GLOBAL = [("2001:0db8:0000:0000:0000:0000:0000:0001", "RoCE v2")]
SECOND = [("0000:0000:0000:0000:0000:ffff:c0a8:0001", "RoCE v2")]


@pytest.mark.parametrize(
    ("gids", "variables", "slot", "address"),
    [
        (ROCE_GIDS + GLOBAL, {}, 3, "10.77.0.1"),
        (ROCE_GIDS[:2], {"NCCL_IB_GID_INDEX": "-1"}, 1, LINK_LOCAL),
        (ROCE_GIDS + GLOBAL, {"NCCL_IB_ADDR_FAMILY": "AF_INET6"}, 4, "2001:db8::1"),
        (ROCE_GIDS + SECOND, {"NCCL_IB_ADDR_RANGE": "192.168.0.0/16"}, 4, "192.168.0.1"),
        (ROCE_GIDS, {"NCCL_IB_GID_INDEX": "2"}, 2, "10.77.0.1"),
    ],
)
def test_the_gid_is_a_routable_one_of_roce_v2(host, gids, variables, slot, address):
    host.port("mlx5_0", gids=gids)
    gid = hcas.discover()[0].choose_gid(RdmaConfig.parse(variables))
    assert (gid.slot, gid.address) == (slot, ip_address(address))


def test_a_gid_is_found_again_in_the_slot_that_a_flap_has_moved_it_to(host):
    host.port("mlx5_0")
    (port,) = opened().ports.values()
    port.path_to(port.info)
    assert port.native.gid_index == 3
    other = ("0000:0000:0000:0000:0000:ffff:0a63:0001", "RoCE v2")
    host.port("mlx5_0", gids=[*ROCE_GIDS[:2], other, other, *ROCE_GIDS[2:]])
    port.path_to(port.info)
    assert port.native.gid_index == 5


def test_a_path_honours_nccls_settings(host):
    host.port("ib", **INFINIBAND)
    host.port("roce")
    tuned = {"NCCL_IB_TC": "106", "NCCL_IB_SL": "3", "NCCL_IB_TIMEOUT": "22", "NCCL_IB_PKEY": "0x2"}
    ib, roce = opened(**tuned, NCCL_IB_RETRY_CNT="5", NCCL_IB_GID_INDEX="3").ports.values()
    path = ib.path_to(ib.info._replace(mtu=1024, lid=9))
    assert path.pop("gid") == list(ip_address(LINK_LOCAL).packed)
    assert path == {
        "mtu": 1024, "lid": 9, "pkey_index": 2, "ece": True, "by_gid": False, "adaptive": True,
        "service_level": 3, "traffic_class": 106, "timeout": 22, "retries": 5,
    }  # fmt: skip
    assert ib.path_to(ib.info._replace(gid="fec0" + ib.info.gid[4:]))["by_gid"]
    path = roce.path_to(roce.info)
    assert (path["by_gid"], path["adaptive"], roce.native.gid_index) == (True, False, 3)


@pytest.mark.parametrize(
    ("port", "variables", "cause"),
    [
        ({"state": "1: DOWN"}, {}, "mlx5_0:1 is down.*cable"),
        ({**INFINIBAND, "state": "2: INIT"}, {}, "is init.*subnet manager"),
        ({"gids": ROCE_GIDS[:1]}, {}, "no such GID.*address"),
        ({}, {"NCCL_IB_GID_INDEX": "4"}, "no such GID.*NCCL_IB_GID_INDEX"),
        ({"layer": "Unspecified"}, {}, "neither InfiniBand nor RoCE"),
        ({}, {"HETCCL_IB_HCA": "bnxt"}, "no RDMA port matches 'bnxt'.*mlx5_0:1"),
    ],
)
def test_an_obstacle_gives_one_warning_or_an_error(host, caplog, port, variables, cause):
    host.port("mlx5_0", **port)
    opened(**variables).report()
    (warning,) = caplog.messages
    with pytest.raises(UsageError, match=f"HETCCL_TRANSPORT is rdma, but .*{cause}") as raised:
        opened(transport="rdma", **variables).report()
    assert warning.removeprefix("using TCP, not RDMA: ") in str(raised.value)


def test_insisting_on_rdma_without_a_nic_is_an_error(host):
    with pytest.raises(UsageError, match=r"has no RDMA NIC\. Set it to auto"):
        opened(transport="rdma").report()


def test_a_build_without_the_headers_says_so_only_where_there_are_nics(host, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "hetccl.engine._verbs", None)
    opened(NCCL_IB_HCA="mlx5", NCCL_IB_SL="nonsense").report()
    assert not caplog.messages
    host.port("mlx5_0")
    host.port("mlx5_1")
    opened().report()
    (warning,) = caplog.messages
    assert warning.count("built without libibverbs' headers; install libibverbs-dev") == 1


def test_a_spare_port_that_is_down_is_no_cause_for_alarm(host, caplog):
    host.port("mlx5_0")
    host.port("mlx5_0", number=2, state="1: DOWN")
    opened().report()
    assert not caplog.messages
    opened(HETCCL_IB_HCA="mlx5_0").report()
    assert "leaving out some RDMA ports: mlx5_0:2 is down" in caplog.text


def test_the_nearest_port_being_down_gives_a_warning(server, caplog):
    (server.root / "class/infiniband/mlx5_0/ports/1/state").write_text("1: DOWN\n")
    (rdma := opened(GPU)).report()
    assert [*rdma.ports] == ["mlx5_1:1", "mlx5_2:1"] and "mlx5_0:1 is down" in caplog.text


def device_memory(opened_files, peer_memory=True):
    def dma_buf(address, nbytes):
        opened_files.append(os.memfd_create("dma-buf"))
        return opened_files[-1]

    def find_pages(address, nbytes):
        if not peer_memory:
            raise VendorError("nvidia_peermem is not loaded")
        return address

    return DeviceMemory(DEVICE_ADDRESS, 8192, dma_buf, find_pages)


@pytest.mark.parametrize(
    ("refuses", "exposed", "words"),
    [
        ((), [(4096, 0, True, "key")], "in device memory, registered as dma-buf"),
        (["dma-buf"], [(4096, 4096, False, "windows")], "registered as peer memory"),
        (["dma-buf", "peer memory"], [], "staged through pinned memory, since mlx5_0:1 could not"),
    ],
)
def test_dma_buf_goes_before_peer_memory(server, monkeypatch, refuses, exposed, words):
    monkeypatch.setattr(FakePort, "refuses", refuses)
    rdma, files = opened(GPU), []
    assert rdma.expose_device(device_memory(files)) == bool(exposed)
    assert rdma.ports["mlx5_0:1"].native.exposed == exposed
    assert words in rdma.explain_memory(["mlx5_0:1"])
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(files[0])


def test_a_refusal_names_both_causes(server, monkeypatch):
    monkeypatch.setattr(FakePort, "refuses", ["dma-buf"])
    (rdma := opened(GPU)).expose_device(device_memory([], peer_memory=False))
    cause = rdma.staged["mlx5_0:1"].cause
    assert "(Operation not supported)" in cause and "(nvidia_peermem is not loaded)" in cause


@pytest.mark.parametrize(("level", "direct"), [("", 2), ("pix", 1), ("3", 3), ("SYS", 4), ("0", 0)])
def test_a_port_that_is_too_far_is_staged(server, level, direct):
    rdma = opened(GPU, HETCCL_IB_HCA="mlx5", **({"NCCL_NET_GDR_LEVEL": level} if level else {}))
    rdma.expose_device(device_memory([]))
    assert [port.info.direct for port in rdma.ports.values()] == [i < direct for i in range(4)]
    if not level:
        words = rdma.explain_memory(["mlx5_0:1", "mlx5_2:1"])
        assert "mlx5_2:1 is too far from the device: PHB" in words and "LEVEL=PHB" in words


def test_a_changed_timeout_reaches_the_next_path(host, caplog):
    host.port("mlx5_0")
    rdma, changed = opened(NCCL_IB_TIMEOUT="14"), {"NCCL_IB_TIMEOUT": "22"}
    (port,) = rdma.ports.values()
    rdma.retune({"NCCL_IB_TIMEOUT": "14"})
    assert port.path_to(port.info)["timeout"] == 14 and not caplog.messages
    assert rdma.conflicts_with(changed) == []
    rdma.retune(changed)
    assert port.path_to(port.info)["timeout"] == 22
    (warning,) = caplog.messages
    assert "links that are already open keep the old ones" in warning


def test_a_changed_choice_of_ports_conflicts(server):
    changed = {"NCCL_IB_HCA": "mlx5_2", "NCCL_IB_TIMEOUT": "22"}
    rdma = opened(NCCL_IB_HCA="mlx5_0")
    assert rdma.conflicts_with({"NCCL_IB_HCA": "mlx5_0"}) == []
    assert rdma.conflicts_with(changed) == rdma.conflicts_with({}) == ["NCCL_IB_HCA"]
    assert opened(transport="tcp", NCCL_IB_HCA="mlx5_0").conflicts_with(changed) == []


def test_correcting_the_value_that_kept_the_ports_closed_conflicts(host):
    host.port("mlx5_0")
    rdma = opened(NCCL_IB_HCA="bnxt")
    assert not rdma.ports
    assert rdma.conflicts_with({"NCCL_IB_HCA": "mlx5"}) == ["NCCL_IB_HCA"]


@pytest.mark.parametrize(
    ("name", "text", "field", "value", "warns"),
    [
        ("NCCL_IB_TIMEOUT", "50", "timeout", 31, True),
        ("NCCL_IB_RETRY_CNT", "13", "retries", 7, True),
        ("NCCL_IB_SL", "nonsense", "service_level", 0, True),
        ("NCCL_IB_GID_INDEX", "999", "gid_index", None, True),
        ("NCCL_IB_ADDR_RANGE", "10.0/16", "addresses", None, True),
        ("NCCL_NET_GDR_LEVEL", "near", "direct_within", pci.Distance.PXB, True),
        ("NCCL_IB_GID_INDEX", "-1", "gid_index", None, False),
        ("NCCL_IB_TC", "0x6a", "traffic_class", 106, False),
        ("NCCL_IB_TC", "010", "traffic_class", 8, False),
        ("NCCL_IB_TC", "106 # lossless", "traffic_class", 106, False),
        ("NCCL_NET_GDR_LEVEL", "NVL", "direct_within", pci.Distance.LOC, False),
        ("NCCL_NET_GDR_LEVEL", "p2c", "direct_within", pci.Distance.PXB, False),
        ("NCCL_NET_GDR_LEVEL", "10", "direct_within", pci.Distance.SYS, False),
    ],
)
def test_a_value_that_nccl_takes_never_costs_rdma(host, caplog, name, text, field, value, warns):
    host.port("mlx5_0")
    (port,) = opened(**{name: text}).ports.values()
    assert getattr(port.config, field) == value
    assert [name in message for message in caplog.messages] == [True] * warns


def test_on_grace_a_nic_reaches_the_device_through_the_cpu(host):
    (host.root / "devices/soc0").mkdir(parents=True)
    (host.root / "devices/soc0/soc_id").write_text("jep106:036b:0241\n")
    for variables in ({}, {"NCCL_NET_GDR_LEVEL": "P2C"}):
        assert RdmaConfig.parse(variables).direct_within is pci.Distance.PHB


TOPO_FILE = """
<!-- What a cloud gives for a virtual machine. -->
<system version="1">
  <cpu numaid="0">
    <pci busid="ffff:ff:01.0" class="0x060400">
      <pci busid="0000:04:00.0"/> <pci busid="0000:0A:00.0"/>
      <pci busid="ffff:ff:03.0"><pci busid="0000:11:00.0"/></pci>
    </pci>
    <pci busid="ffff:ff:02.0"><pci busid="0000:12:00.0"/></pci>
  </cpu>
  <cpu numaid="1"><pci busid="0000:13:00.0"/></cpu>
</system>
"""


@pytest.mark.parametrize(
    ("text", "distances"),
    [(TOPO_FILE, "PIX PXB PHB SYS PHB"), (TOPO_FILE[:-20], "PHB PHB PHB PHB PHB")],
    ids=["whole", "cut short"],
)
def test_nccls_topology_file_gives_the_layout_of_a_flat_machine(
    host, monkeypatch, caplog, text, distances
):
    host.device("00/04")
    for number, bus in enumerate(("0a", "11", "12", "13", "14")):
        host.port(f"mlx5_{number}", host.device(f"00/{bus}"))
    (file := host.root / "topo.xml").write_text(text)
    monkeypatch.setenv("NCCL_TOPO_FILE", str(file))
    rdma = opened(GPU)
    assert [rdma.distance(hca).name for hca in rdma.found] == distances.split()
    assert ("ignoring NCCL_TOPO_FILE" in caplog.text) == (text != TOPO_FILE)
    rdma.near_ports()
    rdma.report()
    assert ("goes through host memory" in caplog.text) == (text != TOPO_FILE)


def test_infiniband_and_roce_cannot_talk(host):
    host.port("ib", **INFINIBAND)
    host.port("roce")
    theirs = [port.info for port in opened(HETCCL_IB_HCA="roce").ports.values()]
    with pytest.raises(Unusable, match="one end has InfiniBand and the other RoCE"):
        asyncio.run(probes.pair_ports(opened(HETCCL_IB_HCA="ib"), theirs, None))


def test_a_port_that_registers_device_memory_but_cannot_write_to_it_stages(server, monkeypatch):
    monkeypatch.setattr(FakePort, "loses_writes", True)
    rdma = opened(GPU)
    assert not rdma.expose_device(device_memory([]))
    assert not any(port.native.exposed or port.info.direct for port in rdma.ports.values())
    assert "turn off PCI ACS" in rdma.explain_memory(["mlx5_0:1"])


def test_pinned_memory_that_a_nic_refuses_costs_a_copy_and_not_the_port(host, monkeypatch, caplog):
    monkeypatch.setattr(FakePort, "refuses", [1 << 30])
    host.port("mlx5_0")
    (rdma := opened()).expose_host(1 << 30, 4096)
    assert list(rdma.ports) == ["mlx5_0:1"] and "cost a copy" in caplog.text


def test_an_infiniband_router_is_crossed_by_the_floating_lid(host):
    here, near, far = (f"fe80:0:{lids}:0:0:0:1" for lids in ("12:1", "13:1", "34:2"))
    host.port("ib", layer="InfiniBand", gids=[(LINK_LOCAL, "IB"), (here, "IB")])
    (port,) = opened().ports.values()
    paths = [
        port.path_to(port.info._replace(gid=ip_address(gid).packed.hex())) for gid in (near, far)
    ]
    assert port.gid.slot == 1
    assert [(path["lid"], path["by_gid"]) for path in paths] == [(7, False), (0x34, True)]


def test_virtual_functions_share_their_ports_rate(host):
    card = host.device("00/01")
    for number, bus in enumerate(("02", "03", "04")):
        host.port(f"mlx5_{number}", function := host.device(f"00/{bus}"))
        if number:
            (function / "physfn").symlink_to(card)
    assert [hca.gbps for hca in hcas.discover()] == [400, 200, 200]


def test_probes_that_fail_at_first_are_tried_again(host, monkeypatch):
    failures = [OSError(errno.ETIMEDOUT, "ibv_modify_qp to RTR")] * 2

    async def probe(*_):
        if failures:
            raise failures.pop()

    host.port("mlx5_0")
    monkeypatch.setattr(probes, "probe", probe)
    theirs = opened().ports["mlx5_0:1"].info
    assert asyncio.run(probes.pair_ports(opened(), [theirs], None)) == [("mlx5_0:1", theirs)]
