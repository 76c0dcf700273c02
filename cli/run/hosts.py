"""The hosts of a job, and the command that starts the agent on each."""

import contextlib
import json
import os
import shlex
import socket
import sys
from collections.abc import Sequence
from typing import NamedTuple

from hetccl.border.tcp import nics
from hetccl.cli.topo import locate
from hetccl.engine.errors import UsageError
from hetccl.topology import hostlists, readers
from hetccl.topology.fleet import Fleet, Host
from hetccl.topology.readers import own
from hetccl.topology.readers.hostfile import Login

MAX_HOSTS = 1024
_AGENT = ("-P", "-m", "hetccl.cli.run.agent")


class JobHost(NamedTuple):
    name: str
    vendor: str = ""
    slots: int | None = None
    """The number of ranks. By default, one for each device."""
    login: Login = Login()
    cluster: str = ""
    """What the files say of the host's place, as a description for HETCCL_CLUSTER."""

    def agent_command(self, ssh: Sequence[str], silence: int) -> list[str]:
        python = self.login.python
        if self._is_here():
            return [os.path.expanduser(python) or sys.executable, *_AGENT]
        options = {
            "BatchMode": "yes",  # Many hosts cannot share one terminal for their passwords.
            "ConnectTimeout": silence,
            "ServerAliveInterval": max(1, silence // 3),
            "ServerAliveCountMax": 3,
        }
        command = [*ssh, "-T", *(f"-o{name}={value}" for name, value in options.items())]
        if self.login.user:
            command += ["-l", self.login.user]
        if self.login.port:
            command += ["-p", self.login.port]
        if python:  # Only a leading ~ is left for the shell.
            home = "~/" if python.startswith("~/") else ""
            remote = f"exec {home}{shlex.join([python.removeprefix(home), *_AGENT])}"
        else:
            choose = (
                f'test -x "$0" && exec "$0" {" ".join(_AGENT)}; exec python3 {" ".join(_AGENT)}'
            )
            remote = shlex.join(["exec", "sh", "-c", choose, sys.executable])
        return [*command, self.name, remote]

    def _is_here(self) -> bool:
        names = {"localhost", socket.gethostname()}
        names.update(str(address.ip) for nic in nics.discover() for address in nic.addresses)
        return self.name in names and not (self.login.user or self.login.port)


def read_hosts(files: Sequence[str], listed: str | None, pythons: Sequence[str]) -> list[JobHost]:
    """The hosts in rank order. With files too, `listed` chooses among theirs."""
    paths = ["/dev/stdin" if file == "-" else locate(file) for file in files]
    fleet, logins = readers.load_with_logins(*paths) if paths else (Fleet((), ()), {})
    hosts = list(fleet.hosts)
    if listed is not None:
        described = {host.name: host for host in hosts}
        names = hostlists.expand(listed, syntax=hostlists.HOST_NAME)
        if files and (unknown := [name for name in names if name not in described]):
            raise UsageError(f"the files do not describe {hostlists.fold(unknown)}; check --hosts")
        hosts = [described.get(name, Host(name)) for name in names]
    hosts = [host for host in hosts if host.devices != 0]
    if not 0 < len(hosts) <= MAX_HOSTS:
        raise UsageError(f"there are {len(hosts)} hosts with slots; list from 1 to {MAX_HOSTS}")
    found = [
        JobHost(
            host.name,
            host.vendor,
            host.devices,
            logins.get(host.name, Login()),
            _description(fleet, host),
        )
        for host in hosts
    ]
    return with_pythons(found, pythons)


def with_pythons(hosts: list[JobHost], pythons: Sequence[str]) -> list[JobHost]:
    """Applies `--python`. One for some hosts wins over the hostfile's, and one for all does not."""
    for text in sorted(pythons, key=lambda text: "=" in text):
        which, _, path = text.partition("=") if "=" in text else ("", "", text)
        names = set[str]()
        with contextlib.suppress(UsageError):
            names.update(hostlists.expand(which))
        chosen = [
            (host.name in names or host.vendor == which) if which else not host.login.python
            for host in hosts
        ]
        if which and not any(chosen):
            raise UsageError(f"--python names {which!r}, which is no host's name or vendor")
        hosts = [
            host._replace(login=host.login._replace(python=path)) if is_chosen else host
            for host, is_chosen in zip(hosts, chosen, strict=True)
        ]
    return hosts


def _description(fleet: Fleet, host: Host) -> str:
    if not (host.path or any(host.fabric)):
        return ""
    return json.dumps(own.write(Fleet(fleet.levels, (host,))))
