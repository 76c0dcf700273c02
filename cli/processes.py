"""Runs ranks as children of this process, which never outlive it."""

import contextlib
import multiprocessing
import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar, cast

from hetccl.engine.errors import DeadlineError, HetcclError, PeerLostError

_Result = TypeVar("_Result")
_FORK = multiprocessing.get_context("fork")  # So that torch is imported once, not by every rank.
_LAST_WORDS_SECONDS = 2.0


def run_ranks(
    environments: Sequence[Mapping[str, str]], body: Callable[[Any, int, int], _Result]
) -> list[_Result]:
    """Call `body(store, rank, size)` in a process for each environment. They talk over loopback."""
    from torch.distributed import TCPStore

    def rank_main(rank: int) -> _Result:
        os.environ.update(environments[rank])
        for library in ("HETCCL", "GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        fd = listener.fileno() if rank == 0 else None
        store = TCPStore(
            host, port, size, rank == 0, timedelta(minutes=5), False, master_listen_fd=fd
        )
        stores.append(store)  # Rank 0 serves it until the others are done.
        return body(store, rank, size)

    size, stores = len(environments), list[Any]()
    with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener:
        host, port = listener.getsockname()
        return in_children([partial(rank_main, rank) for rank in range(size)])


def in_children(
    jobs: Sequence[Callable[[], _Result]], seconds: float | None = None
) -> list[_Result]:
    """The jobs' results. If any fails, the error that is nearest to the cause is raised."""
    pipes: dict[Any, int] = {}
    with contextlib.ExitStack() as cleanup:
        for index, job in enumerate(jobs):
            reader, writer = _FORK.Pipe(duplex=False)
            process = _FORK.Process(target=_child, args=(job, writer), daemon=True)
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            writer.close()
            pipes[cleanup.enter_context(reader)] = index
        results: dict[int, _Result] = {}
        errors: list[HetcclError] = []
        while pipes and (ready := wait(list(pipes), _LAST_WORDS_SECONDS if errors else seconds)):
            for pipe in ready:
                index = pipes.pop(pipe)
                try:
                    outcome = cast(Connection, pipe).recv()
                except EOFError:
                    outcome = HetcclError(f"rank {index} was killed; it may have run out of memory")
                if isinstance(outcome, HetcclError):
                    errors.append(outcome)
                results[index] = outcome
    if errors:
        raise min(errors, key=lambda error: isinstance(error, PeerLostError))
    if pipes:
        raise DeadlineError(f"no answer after {seconds:g} s; a driver may be stuck, or raise -T")
    return [results[index] for index in range(len(jobs))]


def _child(job: Callable[[], object], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends the rest.
    watcher = threading.Thread(target=_exit_with_parent, daemon=True)
    watcher.start()
    try:
        outcome = job()
    except HetcclError as error:
        outcome = error
    except BrokenPipeError:
        outcome = HetcclError("the output was closed")
    except Exception as error:
        traceback.print_exc()
        outcome = HetcclError(f"{type(error).__name__}: {error}")
    pipe.send(outcome)
    watcher.join()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
