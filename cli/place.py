"""`hetccl place`: hosts for a job's groups, in rank order."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from hetccl.cli.topo import FILES_HELP, read
from hetccl.engine.errors import UsageError

if TYPE_CHECKING:
    from hetccl.topology.fleet import Fleet
    from hetccl.topology.placement import Group, Placement

_GROUP_HELP = (
    "HOSTS[,VENDOR][,LEVEL=RULE...], where RULE is PACK, STRICT_PACK, SPREAD or STRICT_SPREAD. "
    "Slashes nest: 4,rack=SPREAD/16,rack=STRICT_PACK is 4 groups of 16 hosts. Repeat it for more."
)
_FORMAT_HELP = "hostfile, or nodelist for Slurm."
_SPARES_HELP = "Hosts of each vendor that each domain keeps free."
_LEVEL_HELP = "The level, such as rack, that keeps spares. By default the innermost with a rule."


class Format(StrEnum):
    HOSTFILE = "hostfile"
    NODELIST = "nodelist"


def place(
    files: Annotated[list[str], typer.Argument(help=FILES_HELP)],
    group: Annotated[list[str], typer.Option("--group", "-g", help=_GROUP_HELP)],
    rule: Annotated[list[str] | None, typer.Option(help="LEVEL=RULE: how the groups lie.")] = None,
    spares: Annotated[int, typer.Option(min=0, help=_SPARES_HELP)] = 0,
    level: Annotated[str, typer.Option(help=_LEVEL_HELP)] = "",
    only: Annotated[str | None, typer.Option(help="Use just these hosts, as in n[1-8].")] = None,
    exclude: Annotated[str, typer.Option(help="Leave out these hosts.")] = "",
    failed: Annotated[str, typer.Option(help="Replace these hosts, in this order.")] = "",
    move: Annotated[
        bool, typer.Option("--move", help="Move a group whole if its domain has no room.")
    ] = False,
    output: Annotated[
        Format, typer.Option("--format", case_sensitive=False, metavar="FORMAT", help=_FORMAT_HELP)
    ] = Format.HOSTFILE,
) -> None:
    """Choose hosts for groups, and print a hostfile or a Slurm node list in rank order."""
    from hetccl.topology import hostlists, placement

    groups = [_group(text) for text in group]
    fleet = read(files)
    request = groups[0]
    if rule or len(groups) > 1:
        request = placement.Group(groups, rules=_rules(rule or ()))
    down = _hosts(fleet, failed)
    result = placement.place(_usable(fleet, only, exclude), request, spares=spares, level=level)
    result = _replace_failed(result, down, move)
    if result.waiting:
        whys = (f"group {number} waits, since {why}" for number, why in result.waiting.items())
        advice = "" if move else "; free a host, or add --move"
        raise placement.NoRoomError(". ".join(whys) + advice)
    if output is Format.HOSTFILE:
        print(*_hostfile(result), sep="\n", flush=True)
        return
    print(hostlists.fold(host.name for host in result.hosts), flush=True)
    if kept := hostlists.fold(host.name for host in result.spares):
        print(f"spares: {kept}", file=sys.stderr)


def _replace_failed(result: "Placement", failed: Iterable[str], move: bool) -> "Placement":
    """Replaces hosts one at a time, so that a further failure keeps the earlier replacements."""
    from hetccl.topology.placement import replace

    usable = {host.name for host in result.fleet.hosts}
    down = [name for name in failed if name in usable]
    for count in range(1, len(down) + 1):
        result = replace(result, down[:count], move=move)
        if result.waiting:
            return replace(result, down, move=move)
    return result


def _group(text: str) -> "Group":
    from hetccl.topology.placement import Group

    group: Group | None = None
    for part in reversed(text.split("/")):
        count, *words = (word.strip() for word in part.split(","))
        vendors = [word for word in words if "=" not in word]
        if not (count.isdecimal() and len(count) < 8) or len(vendors) > 1:
            raise UsageError(f"cannot read the group {text!r}; write it like 4/16,amd,rack=PACK")
        rules = _rules(word for word in words if "=" in word)
        members = [group] * int(count) if group else int(count)
        group = Group(members, vendor="".join(vendors), rules=rules)
    assert group
    return group


def _rules(words: Iterable[str]) -> dict[str, str]:
    rules: dict[str, str] = {}
    for word in words:
        level, _, strategy = (part.strip() for part in word.lower().partition("="))
        if not strategy or level in rules:
            raise UsageError(f"cannot use the rule {word!r}; give a level one, as in rack=PACK")
        rules[level] = strategy
    return rules


def _hosts(fleet: "Fleet", text: str) -> list[str]:
    from hetccl.topology.hostlists import expand, fold

    names = expand(text)
    known = {host.name for host in fleet.hosts}
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"the files do not describe {fold(unknown)}; check the names")
    return names


def _usable(fleet: "Fleet", only: str | None, exclude: str) -> "Fleet":
    names = {host.name for host in fleet.hosts} if only is None else set(_hosts(fleet, only))
    names.difference_update(_hosts(fleet, exclude))
    return dataclasses.replace(
        fleet, hosts=tuple(host for host in fleet.hosts if host.name in names)
    )


def _hostfile(result: "Placement") -> Iterator[str]:
    from hetccl.topology.hostlists import fold

    ranks = dict(zip((host.name for host in result.hosts), result.ranks, strict=True))
    for number, hosts in enumerate(result.groups):
        paths = dict.fromkeys(filter(None, (host.domain(result.level) for host in hosts)))
        domains = fold(path[-1].name for path in paths)
        yield f"# group {number}: {result.level} {domains}" if domains else f"# group {number}"
        for host in hosts:
            yield f"{host.name} slots={ranks[host.name]}" if ranks[host.name] else host.name
    if spares := result.spares:
        yield f"# spares: {fold(host.name for host in spares)}"
