"""`hetccl topo`: the tree of a described cluster, or of this host."""

import json
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from hetccl.cli import display

if TYPE_CHECKING:
    from rich.table import Table
    from rich.tree import Tree

    from hetccl.islands.discovery import DeviceLocation
    from hetccl.topology.fleet import Fleet, Host, LinkSpeed

_SAMPLES = ("h100-mi300x", "two-sites", "three-vendors", "nvl72")
FILES_HELP = (
    "hetccl's descriptions, hostfiles, and Slurm's topology.conf or topology.yaml; or one of "
    f"the samples {', '.join(_SAMPLES)}."
)


def topo(
    files: Annotated[list[str] | None, typer.Argument(help=FILES_HELP)] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a description that lists every host.")
    ] = False,
    labels: Annotated[
        bool, typer.Option("--labels", help="Print this host's labels for `ray start --labels`.")
    ] = False,
) -> None:
    """Merge descriptions of a cluster and draw its tree. With none, show this host."""
    from hetccl.islands.discovery import this_host
    from hetccl.topology.labels import labels_of
    from hetccl.topology.readers import own

    if labels:
        fleet, _ = this_host([*map(locate, files or ())])
        print(",".join(map("=".join, labels_of(fleet, fleet.hosts[0]).items())), flush=True)
        return
    fleet, devices = (read(files), []) if files else this_host()
    if as_json:
        pci = {d.bus_id: {nic: far.name for nic, far in d.distances.items()} for d in devices}
        print(json.dumps(own.write(fleet) | ({"pci": pci} if pci else {}), indent=1), flush=True)
        return
    console = display.console()
    console.print(_tree(fleet))
    if devices:
        console.print(_distances(fleet.hosts[0], devices))


def read(files: Sequence[str]) -> "Fleet":
    from hetccl.topology.readers import load

    fleet = load(*map(locate, files))
    for note in fleet.notes:
        print(f"hetccl: {note}", file=sys.stderr)
    return fleet


def locate(file: str) -> str:
    """The path of a file or of a sample. A user's file wins over a sample of the same name."""
    from hetccl.topology import fleet

    if file not in _SAMPLES or os.path.exists(file):
        return file
    return os.path.join(os.path.dirname(fleet.__file__), "clusters", f"{file}.yaml")


def _tree(fleet: "Fleet") -> "Tree":
    from rich.tree import Tree

    from hetccl.topology.fleet import Path
    from hetccl.topology.hostlists import fold

    members: dict[Path, list[Host]] = defaultdict(list)
    for path, run in groupby(fleet.hosts, lambda host: host.path):
        hosts = list(run)
        for depth in range(len(path) + 1):
            members[path[:depth]] += hosts
    branches: dict[Path, Tree] = {(): Tree(f"cluster: {_totals(fleet.hosts)}")}
    for path, hosts in members.items():
        if path:
            level = fleet.level(path[-1].level)
            speed = "fast" if level.fast else ""
            facts = [_totals(hosts), speed, _link("uplink", level.uplink)]
            branches[path] = branches[path[:-1]].add(_line(" ".join(path[-1]), facts))
        direct = (host for host in hosts if host.path == path)
        for _, run in groupby(direct, lambda host: host._replace(name="")):
            alike = list(run)
            branches[path].add(_line(fold(host.name for host in alike), _hardware(alike[0])))
    return branches[()]


def _line(subject: str, facts: Sequence[str]) -> str:
    return ": ".join(filter(None, (subject, "; ".join(filter(None, facts)))))


def _totals(hosts: Sequence["Host"]) -> str:
    devices = sum(host.devices or 0 for host in hosts)
    text = _counted(len(hosts), "host")
    return f"{text}, {_counted(devices, 'device')}" if devices else text


def _hardware(host: "Host") -> list[str]:
    noun = f"{host.vendor} device".lstrip()
    devices = host.vendor if host.devices is None else _counted(host.devices, noun)
    kinds = [(link, len(list(run))) for link, run in groupby(nic.link for nic in host.nics)]
    nics = (_link(f"{_counted(n, 'NIC')} of", link) or _counted(n, "NIC") for link, n in kinds)
    return [devices, _link("fabric", host.fabric), *nics]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _link(what: str, link: "LinkSpeed") -> str:
    facts = [
        f"{value:,g} {unit}" for value, unit in zip(link, ("Gb/s", "us"), strict=True) if value
    ]
    return f"{what} {', '.join(facts)}" if facts else ""


def _distances(host: "Host", devices: Sequence["DeviceLocation"]) -> "Table":
    known = devices[0].distances
    nics = [nic.name for nic in host.nics if nic.name in known] or list(known)
    table = display.table("device", *nics, "fast domain")
    for device in devices:
        table.add_row(device.bus_id, *(device.distances[nic].name for nic in nics), device.domain)
    return table
