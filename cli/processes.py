"""Runs ranks and other functions as children of this process, which never outlive it."""

import contextlib
import multiprocessing
import os
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar, cast

from hetccl.engine.errors import DeadlineError, HetcclError, PeerLostError

_Result = TypeVar("_Result")
_FORK = multiprocessing.get_context("fork")  # So that torch is imported once, not by every rank.
_ERROR_GRACE_SECONDS = 2.0
"""After one child has failed, how long to wait for the next child's error."""


class ForkedChild:
    """Runs a function in a forked process, which exits when this one does, even by SIGKILL.

    The child ignores Ctrl-C, which is for the parent to handle. It has one extra thread, which
    watches the parent, so a stopped child exits only once it is continued. It may start
    `multiprocessing` children of its own only with `may_fork`.

    The parent must run no other thread, since a lock that is held at the fork stays held in the
    child. So it must not serve a `TCPStore`, whose thread takes glibc's resolver lock.
    """

    def __init__(self, function: Callable[[], object], may_fork: bool = False) -> None:
        self._process = _FORK.Process(target=_child_main, args=(function,), daemon=not may_fork)
        self._process.start()
        assert self._process.pid is not None
        self.pid = self._process.pid

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def send_signal(self, number: int) -> None:
        """Sends a signal to the child, unless it has already exited."""
        if self.is_alive():
            os.kill(self.pid, number)

    def wait(self) -> int | None:
        """Waits for the child to exit. Returns its status, or minus the signal that ended it."""
        self._process.join()
        return self._process.exitcode

    def kill(self) -> None:
        """Kills the child, and waits until it is gone."""
        self._process.kill()
        self._process.join()


def keep_to_loopback() -> None:
    """For ranks that are all on this host, unless the user has chosen their NICs."""
    for library in ("HETCCL", "GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")


def run_ranks(
    environments: Sequence[Mapping[str, str]], body: Callable[[Any, int, int], _Result]
) -> list[_Result]:
    """Calls `body(store, rank, size)` in a child for each environment, all on loopback."""
    from torch.distributed import TCPStore

    def rank_main(rank: int) -> _Result:
        os.environ.update(environments[rank])
        keep_to_loopback()
        fd = listener.fileno() if rank == 0 else None
        store = TCPStore(
            host,
            port,
            world_size=size,
            is_master=rank == 0,
            timeout=timedelta(minutes=5),
            wait_for_workers=False,
            master_listen_fd=fd,
        )
        stores.append(store)  # Rank 0 serves it until the others are done.
        return body(store, rank, size)

    size = len(environments)
    stores: list[TCPStore] = []
    with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener:
        host, port = listener.getsockname()
        return in_children([partial(rank_main, rank) for rank in range(size)])


def in_children(
    jobs: Sequence[Callable[[], _Result]], seconds: float | None = None
) -> list[_Result]:
    """Runs each job in a child of its own, and returns their results.

    If any fails, the error that is nearest to the cause is raised. If `seconds` pass with no
    result, `DeadlineError` is.
    """
    with kept_children(jobs, seconds) as results:
        return results


@contextlib.contextmanager
def kept_children(
    jobs: Sequence[Callable[[], _Result]], seconds: float | None = None
) -> Iterator[list[_Result]]:
    """Like `in_children`, but the children and their threads live until the block is left."""
    pipes: dict[Any, int] = {}
    with contextlib.ExitStack() as cleanup:
        for index, job in enumerate(jobs):
            reader, writer = _FORK.Pipe(duplex=False)
            child = ForkedChild(partial(_send_outcome, job, writer))
            cleanup.callback(child.kill)
            writer.close()
            pipes[cleanup.enter_context(reader)] = index
        yield _receive_results(pipes, seconds)


def _receive_results(pipes: dict[Any, int], seconds: float | None) -> list[Any]:
    results: dict[int, Any] = {}
    errors: list[HetcclError] = []
    while pipes:
        ready = wait(list(pipes), _ERROR_GRACE_SECONDS if errors else seconds)
        if not ready:
            break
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
        causes = [error for error in errors if not isinstance(error, PeerLostError)]
        raise (causes or errors)[0]
    if pipes:
        raise DeadlineError(f"no answer after {seconds:g} s; a driver may be stuck, or raise -T")
    return [results[index] for index in range(len(results))]


def _child_main(function: Callable[[], object]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    function()


def _send_outcome(job: Callable[[], object], pipe: Connection) -> None:
    """Sends the job's result or error. The child then stays, since other ranks may need it."""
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
    _exit_with_parent()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
