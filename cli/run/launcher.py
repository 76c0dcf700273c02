"""Connects to the hosts, checks them, and starts and stops ranks there."""

import itertools
import queue
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from hetccl.cli.rank_layout import Environment
from hetccl.cli.run import checks, facts
from hetccl.cli.run.beacon import Offer
from hetccl.cli.run.connection import Connection, Events
from hetccl.cli.run.facts import Facts
from hetccl.cli.run.hosts import JobHost
from hetccl.cli.run.output import Output
from hetccl.engine.errors import HetcclError, MismatchError, PeerLostError
from hetccl.topology.hostlists import fold

_REPLY_SECONDS = 180.0  # A first import of torch from a shared file system can take minutes.
_KILL_SECONDS = 25.0
_LAST_SECONDS = 3.0
STANDALONE = ("--standalone", "--local-addr=127.0.0.1")
"""torchrun's options for a group of one host's ranks."""


class Script(NamedTuple):
    name: str
    kind: str
    """One of `file`, `module` and `program`."""
    arguments: Sequence[str]

    def command(self, python: str) -> list[str]:
        before = {"file": [python, "-u"], "module": [python, "-u", "-m"], "program": []}
        return [*before[self.kind], self.name, *self.arguments]


@dataclass(frozen=True)
class Job:
    """What the command line asks for."""

    hosts: Sequence[JobHost]
    ranks: checks.RankChoice
    script: Script
    folder: str
    environment: Mapping[str, str]
    ssh: Sequence[str]
    silence: int
    grace: int
    max_restarts: int


class Launcher:
    """Holds the connection to each host, and what it has learnt of the host. All are by name."""

    def __init__(self, job: Job, output: Output) -> None:
        self.job, self.output = job, output
        self.events: Events = queue.SimpleQueue()
        self.connections: dict[str, Connection] = {}
        self.facts: dict[str, Facts] = {}
        self.ranks: dict[str, list[Environment]] = {}
        self._opened: list[Connection] = []
        self._units = itertools.count()

    def connect(self) -> None:
        """Connect to each host that has no connection. Raises unless all fit together."""
        is_first = not self.facts
        hosts = [host for host in self.job.hosts if not self.is_connected(host.name)]
        for connection in self.open(hosts):
            self.connections[connection.host.name] = connection
        if is_first:
            warnings = list(checks.check_together(self.facts, self.ranks, self.job.script.name))
            for name, ranks in self.ranks.items():
                self.output.say(checks.describe(name, self.facts[name], ranks))
            for warning in warnings:
                self.output.say(f"warning: {warning}")

    def is_connected(self, name: str) -> bool:
        return name in self.connections and not self.connections[name].lost

    def open(self, hosts: Sequence[JobHost]) -> list[Connection]:
        """Start an agent on each of these hosts, and check it. Any thread may call this."""
        job, opened = self.job, []
        try:
            for host in hosts:
                command = host.agent_command(job.ssh, job.silence)
                opened.append(Connection(host, command, self.output, self.events))
                self._opened.append(opened[-1])
            self._each(opened, self._inspect)
            self._each(opened, self._check)
        except HetcclError:
            for connection in opened:
                connection.hang_up()
            raise
        return opened

    def _each(self, connections: Iterable[Connection], step: Any) -> None:
        """Raises one error for all the hosts that fail, so that one run shows all to fix."""
        errors: list[HetcclError] = []
        for connection in connections:
            try:
                step(connection)
            except HetcclError as error:
                errors.append(error)
        if errors:
            raise type(errors[0])("\nhetccl: ".join(map(str, errors)))

    def _inspect(self, connection: Connection) -> None:
        job, host = self.job, connection.host
        release = connection.reply(_REPLY_SECONDS)
        if release != facts.release():
            raise MismatchError(
                f"{host.name} has hetccl {release}, and this host {facts.release()}; install the "
                "same hetccl on every host"
            )
        connection.send(
            "inspect",
            folder=job.folder,
            environment=job.environment,
            cluster=host.cluster,
            script=(job.script.name, job.script.kind),
            silence=job.silence,
            grace=job.grace,
        )

    def _check(self, connection: Connection) -> None:
        host = connection.host
        found = msgspec.convert(connection.reply(_REPLY_SECONDS), Facts)
        checks.check_software(host, found, self.job.script.name)
        self.ranks[host.name] = checks.ranks_of(host, found, self.job.ranks)
        self.facts[host.name] = found

    def ask(self, connections: Sequence[Connection], do: str, **arguments: object) -> list[Any]:
        for connection in connections:
            connection.send(do, **arguments)
        return [connection.reply(_REPLY_SECONDS) for connection in connections]

    def common_address(self, offer: Offer, owner: str) -> str:
        """The first of a beacon's addresses that every host reaches."""
        connections = list(self.connections.values())
        reached = self.ask(connections, "reach", offer=offer)
        for address in offer.addresses:
            if all(address in addresses for addresses in reached):
                return address
        best = max(offer.addresses, key=lambda address: sum(address in each for each in reached))
        pairs = zip(connections, reached, strict=True)
        cut_off = fold(each.host.name for each, addresses in pairs if best not in addresses)
        raise PeerLostError(
            f"{cut_off} cannot reach {owner} on port {offer.port} of {', '.join(offer.addresses)}; "
            "list first a host that all reach, or set HETCCL_SOCKET_IFNAME to a network that they "
            "share, or HETCCL_PORTS to ports that the firewall lets through"
        )

    def port_on_first_host(self) -> tuple[str, int]:
        """An address of the first host that all reach, and a port that is free there."""
        first = self.connections[self.job.hosts[0].name]
        offer = msgspec.convert(self.ask([first], "listen")[0], Offer)
        address = self.common_address(offer, first.host.name)
        self.ask([first], "free_port")
        return address, offer.port

    def start(self, name: str, torchrun: Sequence[str], ranks: Mapping[int, Environment]) -> int:
        """Start ranks on a host, under torchrun if it has options. Returns the unit's number."""
        unit = next(self._units)
        self.connections[name].send(
            "start",
            unit=unit,
            torchrun=[*torchrun, f"--nproc-per-node={len(ranks)}"] if torchrun else [],
            command=self.job.script.command(self.facts[name].python),
            ranks=[{"rank": rank, "environment": settings} for rank, settings in ranks.items()],
        )
        return unit

    def stop(self) -> None:
        """End everything on every host. The agents stay."""
        connections = [each for each in self.connections.values() if not each.lost]
        for connection in connections:
            connection.send("stop")
        deadline = time.monotonic() + self.job.grace + _KILL_SECONDS
        for connection in connections:
            try:
                connection.reply(max(0, deadline - time.monotonic()))
            except HetcclError:
                connection.wait(0)

    def kill(self) -> None:
        """End everything now. A host that does not answer ends its ranks when it is hung up on."""

        def kill_all() -> None:
            for connection in self._opened:
                connection.send("kill")
            time.sleep(_LAST_SECONDS)
            for connection in self._opened:
                connection.wait(0)

        # A signal's handler calls this, so its thread may be in the middle of a request.
        threading.Thread(target=kill_all, daemon=True).start()

    def close(self) -> None:
        for connection in self._opened:
            connection.hang_up()
        deadline = time.monotonic() + self.job.grace + _KILL_SECONDS
        for connection in self._opened:
            connection.wait(max(0, deadline - time.monotonic()))
