"""Runs an elastic job: serves its store, and starts again each rank or host that it loses."""

import contextlib
import itertools
import os
import queue
import secrets
import threading
import time
from dataclasses import dataclass, field

from hetccl.cli.rank_layout import Environment
from hetccl.cli.run.beacon import Beacon
from hetccl.cli.run.connection import Event, HostBack, HostLost, RankExited, UnitEnded
from hetccl.cli.run.failures import Failure, first_cause
from hetccl.cli.run.fixed_job import pause_before
from hetccl.cli.run.hosts import JobHost
from hetccl.cli.run.launcher import STANDALONE, Launcher
from hetccl.engine.errors import HetcclError, PeerLostError

_POLL_SECONDS = 0.1
_RETURN_SECONDS = 600.0


@dataclass
class _Replica:
    """What starts and ends as one: a rank, or a host's ranks under their own torchrun."""

    host: str
    settings: list[Environment]
    ranks: list[int] = field(default_factory=list)
    unit: int | None = None
    """Set while it runs."""
    exits: list[Failure] = field(default_factory=list)
    restarts: int = 0
    due: float | None = None
    """When it is to start again."""
    has_given_up: bool = False
    joins: bool = False
    """Whether it was started to join a running job, and not to found one."""


class ElasticJob:
    """The job goes on while any replica runs. If all have failed, it is founded again."""

    def __init__(self, launcher: Launcher, store: str | None, by_host: bool) -> None:
        launcher.connect()
        self._launcher, self._by_host = launcher, by_host
        self._store = store or self._serve_store()
        self._replicas: list[_Replica] = []
        for name, ranks in launcher.ranks.items():
            if by_host:
                self._replicas.append(_Replica(name, ranks))
            else:
                self._replicas += [
                    _Replica(name, [{"LOCAL_RANK": str(index)} | settings])
                    for index, settings in enumerate(ranks)
                ]
        self._url, self._size = "", 0
        self._failures: list[Failure] = []
        """Those since a replica last ended well."""

    def run(self) -> Failure | None:
        """Returns the cause, if the last replicas to run have failed."""
        while True:
            self._found()
            while any(replica.unit is not None for replica in self._replicas):
                with contextlib.suppress(queue.Empty):
                    self._handle(self._launcher.events.get(timeout=_POLL_SECONDS))
                self._restart_due()
            if not self._failures:
                return None
            cause = first_cause(self._failures)
            if not self._available():
                self._await_hosts()
            founders = self._available()
            for replica in founders:
                if replica.due is None:  # One that is due has been counted already.
                    self._count_restart(replica)
            if not self._available():
                return cause
            self._launcher.output.say("no rank is left, so the job starts again")
            self._launcher.stop()
            time.sleep(pause_before(max(replica.restarts for replica in founders)))

    def _await_hosts(self) -> None:
        """Wait for the hosts that are lost. Once one is back, the others have little time left."""
        deadline = time.monotonic() + _RETURN_SECONDS
        wanted = [each for each in self._replicas if not each.has_given_up]
        while len(self._available()) < len(wanted) and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                self._handle(self._launcher.events.get(timeout=_POLL_SECONDS))
            if self._available():
                deadline = min(deadline, time.monotonic() + self._launcher.job.silence)

    def _serve_store(self) -> str:
        """Here, since the job ends with this process anyway. Failing that, on the first host."""
        from hetccl.elastic.store.server import Server

        launcher = self._launcher
        beacon = Beacon()
        try:
            address, port = launcher.common_address(beacon.offer, "this host"), beacon.offer.port
        except PeerLostError:
            address = ""
        finally:
            beacon.close()
        if address:
            threading.Thread(target=Server(address, port).serve_forever, daemon=True).start()
        else:
            address, port = launcher.port_on_first_host()
            first = launcher.job.hosts[0].name
            launcher.ask([launcher.connections[first]], "serve_store", address=address, port=port)
            launcher.output.say(f"warning: the store is on {first}, so the job needs that host")
        return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"

    def _available(self) -> list[_Replica]:
        is_connected = self._launcher.is_connected
        return [
            each for each in self._replicas if is_connected(each.host) and not each.has_given_up
        ]

    def _found(self) -> None:
        """Start all that can start, as a new job in the store. The rest may join it later."""
        scheme, _, rest = self._store.partition("://")
        servers, _, name = rest.partition("/")
        self._url = f"{scheme}://{servers}/{name or 'run'}-{secrets.token_hex(4)}"
        self._failures.clear()
        founders, numbers = self._available(), itertools.count()
        for replica in sorted(
            self._replicas, key=lambda each: not any(each is f for f in founders)
        ):
            replica.ranks = [next(numbers) for _ in replica.settings]
        self._size = sum(len(replica.ranks) for replica in founders)
        self._launcher.output.say(f"the job's store is {self._url}")
        for replica in founders:
            self._start(replica, joins=False)

    def _start(self, replica: _Replica, joins: bool) -> None:
        shared = {
            "HETCCL_STORE": self._url,
            "HETCCL_INITIAL_RANKS": str(self._size),
            "HETCCL_JOIN_ONLY": str(int(joins)),
        }
        ranks = {}
        for rank, settings in zip(replica.ranks, replica.settings, strict=True):
            ranks[rank] = settings | shared
            if not self._by_host:
                everyone = sum(len(each.settings) for each in self._replicas)
                ranks[rank] |= {"RANK": str(rank), "WORLD_SIZE": str(everyone)}
        replica.due, replica.exits, replica.joins = None, [], joins
        replica.unit = self._launcher.start(
            replica.host, STANDALONE if self._by_host else (), ranks
        )

    def _restart_due(self) -> None:
        if any(replica.unit is not None for replica in self._replicas):
            for replica in self._available():
                if replica.due is not None and replica.due <= time.monotonic():
                    self._start(replica, joins=True)

    def _handle(self, event: Event) -> None:
        launcher = self._launcher
        match event:
            case RankExited(_, rank, outcome):
                next(each for each in self._replicas if rank in each.ranks).exits.append(outcome)
            case UnitEnded(unit, outcome):
                for replica in (each for each in self._replicas if each.unit == unit):
                    self._on_end(replica, outcome)
            case HostLost(connection, outcome):
                host = connection.host
                if launcher.connections[host.name] is connection:
                    launcher.output.say(f"{outcome}. Its ranks start again once it answers")
                    for replica in self._replicas:
                        if replica.host == host.name and replica.unit is not None:
                            self._failures.append(outcome)
                            replica.unit = None
                            self._count_restart(replica)
                    threading.Thread(target=self._reconnect, args=(host,), daemon=True).start()
            case HostBack(connection):
                launcher.connections[connection.host.name] = connection
                launcher.output.say(f"{connection.host.name} is back")
                if connection.lost:  # Its own event came first, and was passed over.
                    launcher.events.put(HostLost(connection, connection.lost))

    def _on_end(self, replica: _Replica, outcome: Failure) -> None:
        replica.unit = None
        failures = [each for each in (*replica.exits, outcome) if each.status]
        if not failures:
            self._failures.clear()
            return
        cause = first_cause(failures)
        if (
            replica.joins and cause.status == os.EX_TEMPFAIL
        ):  # The job had ended before it could join.
            return
        self._failures.append(cause)
        self._count_restart(replica)
        limit = self._launcher.job.max_restarts
        plan = f"Restarting it ({replica.restarts} of {limit})"
        self._launcher.output.say(
            f"{cause}. {'Going on without it' if replica.has_given_up else plan}"
        )

    def _count_restart(self, replica: _Replica) -> None:
        replica.restarts += 1
        replica.has_given_up = replica.restarts > self._launcher.job.max_restarts
        replica.due = time.monotonic() + pause_before(replica.restarts)

    def _reconnect(self, host: JobHost) -> None:
        for attempt in itertools.count(2):
            time.sleep(pause_before(attempt))
            try:
                (connection,) = self._launcher.open([host])
            except HetcclError:
                continue
            self._launcher.events.put(HostBack(connection))
            return
