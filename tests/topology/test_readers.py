"""Descriptions of clusters, as people write and save them."""

import json
import random
import re
import subprocess
import sys
import tracemalloc
from itertools import product

import pytest

from hetccl import UsageError
from hetccl.engine.vendor_names import VENDOR_NAMES
from hetccl.topology import hostlists
from hetccl.topology.fleet import Domain, Host, Level, LinkSpeed, Nic
from hetccl.topology.readers import load, own
from hetccl.vendors import CAPABILITIES

OWN = """\
hetccl: 1
levels:
  - {name: site, gbps: 400, latency_us: 2000}
  - {name: rack, fast: true}
hosts:
  - names: gb[01-04]
    site: no
    rack: r[1-2]
    vendor: nvidia
    devices: 4
    fabric: {gbps: 7200}
    nics:
      - names: mlx5_[0-1]
        gbps: 400
  - names: mi1
    site: 01
"""
TREE = """\
SwitchName=top Switches=mid,far
SwitchName=mid Switches=s[1-2] LinkSpeed=100
SwitchName=s1 Nodes=n[1-2]
SwitchName=s2 Nodes=n[3-4]
SwitchName=far Nodes=n5
"""
BLOCKS = """\
BlockName=b1 Nodes=n1
BlockName=b2 Nodes=n2
BlockName=b3 Nodes=n[3-4]
BlockSizes=2,4
"""
SLURM_YAML = """\
---
- topology: other
  tree:
    switches:
      - switch: s1
        nodes: n[2-3]
- topology: main
  cluster_default: true
  tree:
    switches:
      - switch: top
        children: s1
      - switch: s1
        nodes: n[1-2]
- topology: racks
  block:
    block_sizes: [1]
    blocks:
      - block: b1
        nodes: n1
- topology: none
  flat: true
"""
HOSTFILE = """\
a slots=8 type=amd
b:4
c
c
d
me@e max_slots=2 port=22
f[1-2] slots = 3 max-slots=9
fe80::1 slots=1 sockets=2 // as Open MPI has it
/* g
h */
b:2 ifhn=b-ib
"""


@pytest.fixture
def read(tmp_path):
    def write_and_load(*texts):
        files = [tmp_path / f"file{index}" for index in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(*files)

    return write_and_load


def paths(fleet):
    return {host.name: " ".join(map("=".join, host.path)) for host in fleet.hosts}


def test_our_own_format(read):
    fleet = read(OWN)
    assert fleet.levels == (Level("site", LinkSpeed(400, 2000)), Level("rack", fast=True))
    path = (Domain("site", "no"), Domain("rack", "r2"))
    nics = (Nic("mlx5_0", LinkSpeed(400)), Nic("mlx5_1", LinkSpeed(400)))
    assert fleet.hosts[2] == Host("gb03", path, "nvidia", 4, nics, LinkSpeed(7200))
    assert [host.path[-1].name for host in fleet.hosts] == ["r1", "r1", "r2", "r2", "01"]
    assert set(VENDOR_NAMES) == set(CAPABILITIES)


def test_hostfiles(read):
    hosts = read(HOSTFILE).hosts
    slots = {"a": 8, "b": 6, "c": 2, "d": None, "e": 2, "f1": 3, "f2": 3, "fe80::1": 1}
    assert [(host.name, host.devices) for host in hosts] == list(slots.items())
    assert [host.vendor for host in hosts[:2]] == ["amd", ""]


def test_a_tree_of_uneven_depth(read):
    found = paths(read(TREE))
    assert found["n3"] == "switch3=top switch2=mid switch=s2"
    assert found["n5"] == "switch3=top switch=far"


def test_a_fat_tree_with_no_root_and_a_host_under_two_switches(read):
    fleet = read(
        "SwitchName=l1 Nodes=n[1-2]\nSwitchName=l2 Nodes=n[2-3]\nSwitchName=l3 Nodes=n4\n"
        "SwitchName=half Switches=l1\nSwitchName=a Switches=l[1-2]\nSwitchName=b Switches=l[1-2]"
    )
    one, two = "switch2=a switch=l1", "switch2=a switch=l2"
    assert paths(fleet) == {"n1": one, "n2": one, "n3": two, "n4": "switch=l3"}
    assert re.search("file0:2: l2 also has n2", *fleet.notes)


def test_blocks_join_into_larger_ones(read):
    found = paths(read(BLOCKS))
    assert (found["n2"], found["n4"]) == ("block4=b1..b2 block=b2", "block4=b3 block=b3")


def test_the_default_topology_wins_and_the_others_add_to_it(read):
    assert paths(read(SLURM_YAML)) == {
        "n1": "switch2=top switch=s1 block=b1",
        "n2": "switch2=top switch=s1",
        "n3": "switch=other:s1",
    }


def test_rings_and_toruses_are_domains(read):
    assert paths(read("RingName=r0 Nodes=n[2,1]")) == {"n2": "ring=r0", "n1": "ring=r0"}
    fleet = read("""
- {topology: a, flat: {alpha_step_rank: true}, enable_one_node_select: true}
- {topology: b, ring: {rings: [{ring: r0, nodes: n1}]}}
- topology: c
  torus3d:
    toruses:
      - {name: t1, dims: {x: 2, y: 1, z: 1}, nodes: "n[1-2]", placements: []}
      - {name: t2, nodes: null, regions: [{anchor: {x: 0}, nodes: n3}]}
""")
    assert paths(fleet) == {"n1": "torus=t1 ring=r0", "n2": "torus=t1", "n3": "torus=t2"}


def test_a_switch_may_have_any_name(read):
    fleet = read("SwitchName=MF0;ib:SX/U1 Nodes=a\nSwitchName=<b>$top Switches=MF0;ib:SX/U[1]")
    assert paths(fleet) == {"a": "switch2=<b>$top switch=MF0;ib:SX/U1"}
    assert read(json.dumps(own.write(fleet))) == fleet


def test_domains_share_hosts_in_the_written_order(read):
    hosts = "[{names: 'n[1-6]', a: 'a[2,1]', b: [x, y, z]}, {name: m, a: ~}]"
    text = f"hetccl: 1\nlevels: [a, b]\nhosts: {hosts}"
    found = [" ".join(domain.name for domain in host.path) for host in read(text).hosts]
    assert found == ["a2 x", "a2 x", "a2 y", "a1 y", "a1 z", "a1 z", ""]


def test_continued_quoted_and_included_lines(read, tmp_path):
    (tmp_path / "leaves").write_text('SwitchName = s1 \\\n  Nodes="n1, n2" # two\n')
    fleet = read("Include leaves\nSwitchName=top Switches=s1")
    assert paths(fleet) == dict.fromkeys(("n1", "n2"), "switch2=top switch=s1")


def test_merging_nests_levels_by_size_and_lets_the_later_file_win(read):
    racks = "BlockName=b1 Nodes=n[1-4]\nBlockName=b2 Nodes=n5"
    leaves = "SwitchName=s1 Nodes=n[1-2]\nSwitchName=s2 Nodes=n[3-4]"
    speeds = "hetccl: 1\nlevels: [{name: block, fast: yes, gbps: 1, latency_us: 3}]"
    faster = "hetccl: 1\nlevels: [{name: block, gbps: 2}]"
    for files in ((racks, leaves), (leaves, racks)):
        fleet = read("n3 slots=8 type=amd", *files, speeds, faster, "n3 slots=4")
        path = (Domain("block", "b1"), Domain("switch", "s2"))
        assert fleet.hosts[0] == Host("n3", path, "amd", 4) and len(fleet.hosts) == 5
        assert fleet.levels[0] == Level("block", LinkSpeed(2, 3), fast=True)
    with pytest.raises(UsageError, match="levels a, b in different orders"):
        read("hetccl: 1\nlevels: [a, b]", "hetccl: 1\nlevels: [b, a]")


@pytest.mark.parametrize("text", [OWN, TREE, BLOCKS, SLURM_YAML, HOSTFILE], ids=range(5))
def test_a_file_reads_the_same_however_it_was_saved(read, text):
    clean, windows = read(text), text.replace("\n", "\r\n")
    for saved in (
        windows.encode("utf-8-sig"),
        windows.encode("utf-16"),
        f"# Caf\xe9\n\n{text}".encode("latin-1"),
        text.replace("\n", "\r"),
        f"\ufeff# one file of two\n\ufeff{text}",
        text.replace("\n", "  # why\n\n").rstrip(),
        re.sub(r"[\w-]+(?= ?=|:\s)", lambda key: key[0].upper(), text),
        json.dumps(own.write(clean)),
    ):
        assert read(saved) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n\nb slots=eight", "3: expected a whole number"),
        ("a\nb slot=8", "2: 'slot' is not known here; use slots"),
        ("a\nb 8", "2: expected KEY=VALUE, not '8'"),
        ("a type=amd\na type=nvidia", "2: a was amd above"),
        ("a\nb:8,c:8", "2: 'b:8' is neither a name nor a range"),
        ("a\nb:2:mlx5_0", "2: 'b:2:mlx5_0' is neither a name nor a range"),
        ("/* a\nb */ c # \f\nd$(id)", r"3: 'd\$\(id\)' is neither a name nor a range"),
        ("SwitchName=s\x1b Nodes=a", "1: .* is neither a name nor a range"),
        (f"n[1-{10**18}]", "1: .* past the limit of 18 digits"),
        ("a\n:4", "2: the line names no host"),
        ("SwitchName=s Nodes=n[1-\n", r"1: 'n\[1-' is neither a name nor a range"),
        ("SwitchName=s Nodes=n[4-1]\n", r"1: 'n\[4-1\]' is a bad range"),
        ("SwitchName=s Nodes=a\nNodes=b", "2: switchname is missing"),
        ("SwitchName=s Nodes=a nodes=b", "1: nodes is given twice"),
        ("SwitchName=s Nodes=a\nSwitchName=s Nodes=b", "2: s is already defined at .*file0:1"),
        ("SwitchName=s Nodes=a\nSwitchName=t Switches=u", "2: t has the child u, which is not"),
        ("#\nSwitchName=s Switches=t\nSwitchName=t Switches=s", "2: switches are below them"),
        ("BlockName=b Nodes=a\nBlockSizes=4,6", "2: block size 6 must be a larger multiple of 4"),
        ("Include file0", "1: over 64 files are included"),
        ("Include gone", "1: there is no file"),
        (SLURM_YAML.replace("children", "childs"), "12: 'childs' is not known here"),
        (OWN.replace("hetccl: 1", "hetccl: 2"), "1: this hetccl reads version 1"),
        (OWN.replace("hetccl: 1\n", ""), "1: hetccl is missing"),
        (OWN.replace("nvidia", "nvida"), "9: 'nvida' is not known here; use nvidia, amd"),
        (OWN.replace("r[1-2]", "r[1-3]"), "8: 4 hosts do not divide evenly among 3 of rack"),
        (OWN.replace("site: no", "site: US East"), "7: site needs a name with no space in it"),
        (OWN.replace("mlx5_[0-1]", "mlx5_[0-256]"), "13: a host has at most 256 NICs"),
        (OWN.replace("7200", "7200G"), "11: expected a number above 0"),
        (OWN.replace("mi1", "gb02"), "15: gb02 is described twice"),
        (OWN.replace("name: rack", "name: host"), "4: the name host is taken"),
        (OWN.replace("    vendor", "\tvendor"), "9: this is not YAML"),
        ("[" * 100 + "]" * 100, r"1: this is not YAML \(too deep"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_names_its_file_and_line(read, text, message):
    with pytest.raises(UsageError, match=f"file0:{message}"):
        read(text)


def test_a_missing_empty_or_endless_file(read, tmp_path):
    for file, message in ((tmp_path / "gone", "No such file"), ("/dev/zero", "over 16 MiB")):
        with pytest.raises(UsageError, match=message):
            load(file)
    with pytest.raises(UsageError, match="file0 is empty"):
        read("# nothing\n")


@pytest.mark.parametrize(
    "names",
    ["n[0-1000000]", "n" + f"[1-{10**17}]" * 254, "r[1-1001]n[1-1000]", "a[1-999999],b,c"],
    ids=range(4),
)
def test_a_range_past_a_million_is_refused_before_it_is_expanded(names):
    tracemalloc.start()
    with pytest.raises(UsageError, match="limit of 1,000,000"):
        hostlists.expand(names)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_the_limit_is_on_a_whole_file(read):
    with pytest.raises(UsageError, match=r"file0:2: .* limit of 1,000,000"):
        read("SwitchName=s Nodes=a[1-9]\nSwitchName=t Nodes=b[1-999995]")


def test_only_hosts_count_towards_the_limit_on_hosts(read, monkeypatch):
    monkeypatch.setattr(hostlists, "MAX_HOSTS", 4)
    assert len(read("SwitchName=s Nodes=n[1-4]").hosts) == 4
    with pytest.raises(UsageError, match="limit of 4"):
        read("SwitchName=s Nodes=n[1-5]")


def test_ranges_are_slurms():
    assert hostlists.expand("z,n[08-10,3]-ib") == ["z", "n08-ib", "n09-ib", "n10-ib", "n3-ib"]
    assert hostlists.expand("r[1-2]n[1-2]") == ["r1n1", "r1n2", "r2n1", "r2n2"]
    assert hostlists.expand("n[01-101]") == [f"n{number:02}" for number in range(1, 102)]
    assert hostlists.expand("n[9-010,00-1]") == ["n9", "n10", "n00", "n01"]
    assert hostlists.expand(r"{1..2}\$[1-2]") == [r"{1..2}\$1", r"{1..2}\$2"]
    assert hostlists.fold(["n08", "n09", "n10", "n12", "n01", "x"]) == "n[08-10,12,01],x"


def test_folding_keeps_every_name_and_the_order():
    numbers = ["".join(digits) for n in range(4) for digits in product("019", repeat=n)]
    every = [stem + number for stem in ("a", "r1n", "10.0.") for number in numbers]
    for seed in range(300):
        rng = random.Random(seed)
        names = rng.sample(every, rng.randrange(len(every)))
        if seed % 2:  # So that many count up.
            names.sort(key=every.index)
        assert hostlists.expand(hostlists.fold(names)) == names, seed


@pytest.mark.parametrize(
    ("name", "head", "entry"),
    [
        ("a.yaml", "hetccl: 1\nhosts:\n", "- a\n"),
        ("topology.conf", "", "SwitchName=s{} Nodes=a\n"),
        ("hosts", "", "a slots={}\n"),
    ],
)
def test_a_malformed_file_at_the_size_limit_is_refused_in_1_gib(tmp_path, name, head, entry):
    lines = "".join(entry.format(n + 1) for n in range(4 << 20 if "{" not in entry else 1 << 20))
    (file := tmp_path / name).write_text((head + lines)[: 16 << 20].rpartition("\n")[0])
    command = ["prlimit", f"--data={1 << 30}", sys.executable, "-m", "hetccl.cli", "topo", file]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert outcome.returncode == 2 and outcome.stderr.count("\n") == 1, outcome.stderr
    assert re.search(rf"{name}(:|, line )\d", outcome.stderr)
