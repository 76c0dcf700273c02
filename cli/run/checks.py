"""Checks that the hosts fit the job and each other, and works out the ranks of each."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hetccl.cli import rank_layout
from hetccl.cli.rank_layout import Environment, VendorRequest
from hetccl.cli.run.facts import Facts
from hetccl.cli.run.hosts import JobHost
from hetccl.engine.errors import HetcclError, MismatchError, UsageError
from hetccl.topology.hostlists import fold

_OLDEST_TORCH = (2, 11)
_MAX_RANKS = 256  # On one host.


class RankChoice(NamedTuple):
    """What the command line says of the ranks."""

    vendors: list[VendorRequest] | None
    """From `--vendors`. It is empty without that on this host, and None if hosts are listed."""
    emulate: bool | None
    default_vendor: str


def check_software(host: JobHost, facts: Facts, script: str) -> None:
    version = tuple(map(int, re.findall(r"\d+", facts.torch)[:2]))
    if version < _OLDEST_TORCH:
        found = f"torch {facts.torch}" if version else "no torch"
        raise MismatchError(
            f"{facts.python} on {host.name} has {found}; "
            "install the vendor's build of 2.11 or later there, or name another with --python"
        )
    if not facts.script:
        raise UsageError(
            f"{host.name} has no {script}, in the folder {facts.folder}; copy it there, or "
            "choose the folder with --workdir"
        )


def ranks_of(host: JobHost, facts: Facts, choice: RankChoice) -> list[Environment]:
    """The settings of each of the host's ranks."""
    if choice.vendors is not None:
        return _local_ranks(facts, choice)
    present = next((name for name, count in facts.devices.items() if count), "")
    vendor = host.vendor or choice.default_vendor or present or "cpu"
    is_emulated = bool(choice.emulate) and vendor != "cpu"
    found = 0 if is_emulated else facts.devices.get(vendor, 0)
    if vendor == "cpu" and facts.drivers and not (host.vendor or choice.default_vendor):
        vendor = facts.drivers[0]  # Its ranks would quietly train on the CPU.
    if vendor != "cpu" and not is_emulated and not found:
        raise HetcclError(
            f"torch {facts.torch} sees no {vendor} device on {host.name}; install the vendor's "
            f"driver and its build of torch for {facts.python}, or give the host vendor=cpu, or "
            "add --emulate"
        )
    slots = host.slots or found or 1
    if slots > (found or _MAX_RANKS):
        limit = f"{found} {vendor} devices" if found else f"room for {_MAX_RANKS} ranks"
        raise HetcclError(f"{host.name} has {limit}, but {slots} slots; give it fewer")
    settings = {"HETCCL_VENDOR": vendor, "HETCCL_EMULATE": str(int(is_emulated))}
    return [settings | {"HETCCL_HOSTID": host.name} for _ in range(slots)]


def _local_ranks(facts: Facts, choice: RankChoice) -> list[Environment]:
    requests = choice.vendors
    if not requests and choice.default_vendor:
        requests = [VendorRequest(choice.default_vendor, None)]
    ranks = rank_layout.local_ranks(requests, facts.devices, choice.emulate)
    for settings in ranks:
        # Scripts take LOCAL_RANK both for a device's index and for a place among the host's ranks.
        if not _has_real_device(settings, facts):
            del settings["LOCAL_RANK"]
    return ranks


def check_together(
    facts: Mapping[str, Facts], ranks: Mapping[str, Sequence[Environment]], script: str
) -> Iterator[str]:
    """Raises if the hosts cannot form a job, and yields warnings. Both maps are by name."""
    users: dict[tuple[str, str], str] = {}
    for name, (first, *_) in ranks.items():
        if _has_real_device(first, facts[name]):
            other = users.setdefault((facts[name].network, first["HETCCL_VENDOR"]), name)
            if other != name:
                raise UsageError(f"{other} and {name} are the same host; list it once")
    first_name = next(iter(facts))
    if differing := [name for name in facts if facts[name].script != facts[first_name].script]:
        yield f"{script} on {fold(differing)} differs from the one on {first_name}"


def describe(name: str, facts: Facts, ranks: Sequence[Environment]) -> str:
    counts: dict[str, int] = {}
    for settings in ranks:
        is_emulated = settings["HETCCL_VENDOR"] != "cpu" and not _has_real_device(settings, facts)
        kind = settings["HETCCL_VENDOR"] + (" (emulated)" if is_emulated else "")
        counts[kind] = counts.get(kind, 0) + 1
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    return f"{name}: {kinds}, with torch {facts.torch}"


def _has_real_device(settings: Environment, facts: Facts) -> bool:
    has_device = settings["HETCCL_VENDOR"] != "cpu" and settings["HETCCL_EMULATE"] == "0"
    return has_device and not facts.has_emulated_gpu
