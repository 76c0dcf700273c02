"""hetccl's own description of a cluster. docs/reference/cluster.md defines it."""

import math
import re
from collections.abc import Callable, Iterator, Mapping

from hetccl.engine.vendor_names import VENDOR_NAMES
from hetccl.topology.fleet import HOST, Domain, Fleet, Host, Level, LinkSpeed, Nic
from hetccl.topology.readers.source import MAX_LEVELS, SourceValue

VERSION = 1
_MAX_NICS = 256
_LINK = ("gbps", "latency_us")
_NAMES = ("names", "name")
_HOST = ("vendor", "devices", "nics", "fabric")


def read(document: SourceValue) -> Fleet:
    top = document.keys("hetccl", others=("levels", "hosts", "pci"))
    if top["hetccl"].integer() != VERSION:
        raise top["hetccl"].error(f"this hetccl reads version {VERSION} of the format; upgrade it")
    levels: dict[str, Level] = {}
    for entry in top["levels"].items() if "levels" in top else ():
        level = _level(entry)
        if level.name in (*levels, *_HOST, *_NAMES, HOST):
            raise entry.error(f"the name {level.name} is taken; give this level another")
        if len(levels) == MAX_LEVELS:
            raise entry.error(f"a cluster has at most {MAX_LEVELS} levels")
        levels[level.name] = level
    hosts: dict[str, Host] = {}
    for entry in top["hosts"].items() if "hosts" in top else ():
        for host in _hosts(entry, levels):
            if hosts.setdefault(host.name, host) is not host:
                raise entry.error(f"{host.name} is described twice; take it out of one entry")
    return Fleet(tuple(levels.values()), tuple(hosts.values()))


def _level(entry: SourceValue) -> Level:
    if isinstance(entry.raw, str):
        return Level(entry.name().lower())
    keys = entry.keys("name", others=(*_LINK, "fast"))
    name = keys["name"].name().lower()
    return Level(name, uplink=_link(keys), fast="fast" in keys and keys["fast"].flag())


def _link(keys: Mapping[str, SourceValue]) -> LinkSpeed:
    return LinkSpeed(*(keys[key].number() if key in keys else None for key in _LINK))


def _hosts(entry: SourceValue, levels: Mapping[str, Level]) -> Iterator[Host]:
    keys = entry.keys(others=(*_NAMES, *_HOST, *levels))
    names = _names(entry, keys, SourceValue.hosts)
    vendor = keys["vendor"].choice(VENDOR_NAMES) if "vendor" in keys else ""
    devices = keys["devices"].integer() if "devices" in keys else None
    nics = tuple(_nics(keys["nics"])) if "nics" in keys else ()
    fabric = _link(keys["fabric"].keys(others=_LINK)) if "fabric" in keys else LinkSpeed()
    if len(nics) > _MAX_NICS:
        raise keys["nics"].error(f"a host has at most {_MAX_NICS} NICs; check their ranges")
    by_level = [_domains(level, keys[level], len(names)) for level in levels if level in keys]
    # Each level's domains divide the hosts evenly, so this many hosts in a row have one path.
    run = math.gcd(len(names), *(len(names) // len(domains) for domains in by_level))
    for start in range(0, len(names), run):
        path = tuple(domains[start * len(domains) // len(names)] for domains in by_level)
        for name in names[start : start + run]:
            yield Host(name, path, vendor, devices, nics, fabric)


def _domains(level: str, value: SourceValue, hosts: int) -> list[Domain]:
    names = value.names()
    if not names or any(re.search(r"[^,\s]\s+[^,\s]", item.text) for item in value.items()):
        raise value.error(
            f"{level} needs a name with no space in it, or several with commas between"
        )
    if hosts % len(names):
        raise value.error(
            f"{hosts} hosts do not divide evenly among {len(names)} of {level}; "
            "give those that differ an entry of their own"
        )
    return [Domain(level, name) for name in names]


def _nics(value: SourceValue) -> Iterator[Nic]:
    for entry in value.items():
        keys = entry.keys(others=(*_NAMES, *_LINK))
        yield from (Nic(name, _link(keys)) for name in _names(entry, keys, SourceValue.names))


def _names(
    entry: SourceValue, keys: Mapping[str, SourceValue], read: Callable[[SourceValue], list[str]]
) -> list[str]:
    names = [name for key in _NAMES if key in keys for name in read(keys[key])]
    if not names:
        raise entry.error("names is missing; add it, as in `names: n[01-16]`")
    return names


def write(fleet: Fleet) -> dict[str, object]:
    """Returns a description with an entry for each host. `read` gives the same fleet back."""
    levels = [
        {"name": level.name, **_known(level.uplink._asdict()), "fast": level.fast}
        for level in fleet.levels
    ]
    return {"hetccl": VERSION, "levels": levels, "hosts": list(map(_entry, fleet.hosts))}


def _entry(host: Host) -> dict[str, object]:
    nics = [{"name": nic.name, **_known(nic.link._asdict())} for nic in host.nics]
    facts = (host.vendor, host.devices, nics, _known(host.fabric._asdict()))
    return {"name": host.name, **dict(host.path), **_known(dict(zip(_HOST, facts, strict=True)))}


def _known(facts: Mapping[str, object]) -> dict[str, object]:
    return {key: fact for key, fact in facts.items() if fact or fact == 0}
