"""Finds a running job, and asks its ranks for their records."""

import asyncio
import concurrent.futures
import contextlib
import json
import os
import secrets
import socket
import threading
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from hetccl.engine.errors import PeerLostError, UsageError

if TYPE_CHECKING:
    from hetccl.border.address import PeerAddress
    from hetccl.diagnosis.records import Record, Silence
    from hetccl.elastic.protocol.records import Heartbeat, MemberInfo, View
    from hetccl.islands.peer_info import PeerInfo

JOB_HELP = (
    "A rank's or launcher's pid, MASTER_ADDR:MASTER_PORT, file://STORE, or an elastic job's "
    "tcp://HOST:PORT[/JOB] or etcd://HOST:PORT[/JOB]."
)
_TIMEOUT_SECONDS = 5.0
_SIGNS_OF_A_RANK = ("MASTER_PORT", "SLURM_STEP_NODELIST", "PMIX_NAMESPACE", "HETCCL_STORE")
_LAUNCHER_PREFIXES = ("MASTER_", "SLURM_", "OMPI_COMM_", "MV2_COMM_", "PMI", "MPI_LOCAL")


def resolve(job: str) -> str:
    """Turns a pid into the address of its job's store, and takes on that job's HETCCL_TOKEN."""
    from hetccl.bootstrap import launchers

    if not job.isdecimal():
        return job
    environment = _environment_of(int(job))
    if token := environment.get("HETCCL_TOKEN"):
        os.environ.setdefault("HETCCL_TOKEN", token)
    if store := environment.get("HETCCL_STORE"):
        return store
    for name in {*os.environ, *environment}:
        if name.startswith(_LAUNCHER_PREFIXES):
            os.environ[name] = environment.get(name, "")
    host, port = launchers.store_address()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_elastic(job: str) -> bool:
    return "://" in job and not job.startswith("file://")


def read_elastic(url: str) -> "tuple[View | None, Mapping[str, Heartbeat]]":
    """Returns an elastic job's current view, if it has one, and its heartbeats by name."""
    from hetccl.elastic.store.client import StoreClient
    from hetccl.elastic.store.membership_store import MembershipStore
    from hetccl.settings import job_token

    try:
        client = StoreClient(url, _TIMEOUT_SECONDS)
        return MembershipStore(client, job_token(), read_only=True).read()
    except OSError as error:
        raise PeerLostError(
            f"cannot reach the store ({error}); if it is down, its job trains on, but can drop and "
            "admit no member until it is started again at the same address"
        ) from error


def peer_info_of(info: "MemberInfo") -> "PeerInfo":
    """Parses a member's peer info, whichever release of hetccl wrote it."""
    from hetccl.islands.peer_info import parse_peer_info

    return parse_peer_info(json.loads(info.peer_info)["value"])


def peer_addresses_in(view: "View | None") -> "list[PeerAddress]":
    if view is None:
        return []
    return [peer_info_of(info).address for info in view.members]


def find_ranks(job: str) -> "list[PeerAddress]":
    """Returns the addresses of a job's ranks, in rank order. `JOB_HELP` says what `job` is."""
    if not is_elastic(job):
        return _read_directory(job)
    view, _ = read_elastic(job)
    if peer_addresses := peer_addresses_in(view):
        return peer_addresses
    raise PeerLostError("no job has formed in this store")


def fetch_records(peer_addresses: "Sequence[PeerAddress]") -> "list[Record | Silence]":
    """Asks each rank for its record. One that does not answer has a `Silence` instead."""
    from hetccl.diagnosis.records import Peer
    from hetccl.diagnosis.rpc import RpcClient
    from hetccl.settings import job_token

    peers = [
        (Peer(each.process_id, rank, each.host), each) for rank, each in enumerate(peer_addresses)
    ]
    return asyncio.run(RpcClient(secrets.randbits(63), job_token()).records(peers))


def _read_directory(job: str) -> "list[PeerAddress]":
    """Reads the ranks' addresses from the torch store of a job that is not elastic."""
    from hetccl.elastic.store.client import parse_address

    path = job.removeprefix("file://")
    address = None
    if not job.startswith("file://"):
        address = parse_address(job)
    elif not Path(path).is_file():
        raise UsageError(f"there is no store at {path}; give the job's init_method")
    found: concurrent.futures.Future[list[PeerAddress]] = concurrent.futures.Future()

    def read() -> None:
        try:
            store = TCPStore(*address, timeout=timeout) if address else FileStore(path, -1)
            found.set_result(directory.read(store))
        except Exception as error:
            found.set_exception(error)

    try:
        if address:  # torch would try again until its timeout, and log each try.
            socket.create_connection(address, _TIMEOUT_SECONDS).close()
        from torch.distributed import DistError, FileStore, TCPStore

        from hetccl.diagnosis import directory

        # torch's timeouts do not cover a server that is stopped.
        timeout = timedelta(seconds=_TIMEOUT_SECONDS)
        threading.Thread(target=read, daemon=True).start()
        try:
            return found.result(_TIMEOUT_SECONDS)
        except DistError as error:
            raise ConnectionError(str(error).splitlines()[0]) from error
    except OSError as error:
        raise PeerLostError(
            f"cannot reach the store ({str(error) or 'no answer'}); if the job has ended, or the "
            "rank that serves the store is stopped, give `hetccl diagnose` the folder that "
            "HETCCL_RECORDS named"
        ) from error


def _environment_of(pid: int) -> Mapping[str, str]:
    """Returns the environment of a rank that the process has started, or else its own."""
    try:
        process = psutil.Process(pid)
        for each in (*reversed(process.children(recursive=True)), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                environment = each.environ()
                if any(name in environment for name in _SIGNS_OF_A_RANK):
                    return environment
    except (psutil.Error, OverflowError) as error:
        raise UsageError(f"cannot look at process {pid} ({error}); give one of your own") from error
    raise UsageError(f"process {pid} was started with no MASTER_PORT; give the store's HOST:PORT")
