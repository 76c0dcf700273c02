"""Reads descriptions of a cluster: hetccl's own, hostfiles, and Slurm's two topology files."""

import os
import re

from hetccl.engine.errors import UsageError
from hetccl.engine.garbage import without_gc
from hetccl.topology.fleet import Fleet, merge
from hetccl.topology.hostlists import MAX_HOSTS
from hetccl.topology.readers import hostfile, own, slurm
from hetccl.topology.readers.source import Source

__all__ = ["load"]

_YAML = re.compile(r"[-\[{%]|[\"']?\w+[\"']?\s*:(\s|$)")
_CONF = re.compile(r"\w+\s*=|include\s", re.IGNORECASE)


def load(*files: str | os.PathLike[str]) -> Fleet:
    """Reads and merges the files, and tells each one's format from its content.

    A mistake raises a `UsageError` that names the file and the line.
    """
    fleet, _ = load_with_logins(*files)
    return fleet


@without_gc()
def load_with_logins(*files: str | os.PathLike[str]) -> tuple[Fleet, dict[str, hostfile.Login]]:
    """Also returns what the hostfiles among them say of logging in, by host."""
    logins: dict[str, hostfile.Login] = {}
    fleet = merge([_read(Source(file), logins) for file in files])
    if len(fleet.hosts) > MAX_HOSTS:
        raise UsageError(f"the files have {len(fleet.hosts):,} hosts; the limit is {MAX_HOSTS:,}")
    return fleet, logins


def _read(source: Source, logins: dict[str, hostfile.Login]) -> Fleet:
    first = next(source.lines(), None)
    if first is None:
        raise UsageError(f"{source.name} is empty, but for comments; list some hosts in it")
    if not _YAML.match(first.text):
        return slurm.read_conf(source) if _CONF.match(first.text) else hostfile.read(source, logins)
    document = source.yaml()
    return slurm.read_yaml(document) if document.is_list else own.read(document)
