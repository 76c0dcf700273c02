"""The ranks that `hetccl selftest` checks, and the store at which they meet.

The ranks are forked from this process, so only its children may load a driver or serve the store.
"""

import contextlib
import socket
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import NamedTuple

from torch.distributed import DistError, TCPStore

from hetccl.bootstrap import launchers
from hetccl.bootstrap.rendezvous import Gather
from hetccl.cli import processes, rank_layout
from hetccl.cli.rank_layout import Environment, VendorRequest
from hetccl.cli.ranks import gatherer
from hetccl.engine.errors import PeerLostError


class Job(NamedTuple):
    """The ranks that this command starts, and the job that they are part of."""

    ranks: Mapping[int, Environment]
    size: int
    store_address: tuple[str, int]
    gather: Gather
    """Among the commands, of which a launcher starts one for each rank."""
    timeout: float
    nbytes: int


@contextlib.contextmanager
def local_job(
    requests: list[VendorRequest] | None, emulate: bool | None, timeout: float, nbytes: int
) -> Iterator[Job]:
    """Every rank is on this host."""
    (devices,) = processes.in_children([rank_layout.count_devices], timeout)
    ranks = dict(enumerate(rank_layout.local_ranks(requests, devices, emulate)))
    processes.keep_to_loopback()
    with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener:
        host, port = listener.getsockname()
        with _held_by_child(
            lambda: TCPStore(host, port, is_master=True, master_listen_fd=listener.fileno()),
            timeout,
        ):
            yield Job(ranks, len(ranks), (host, port), lambda _, value: [value], timeout, nbytes)


@contextlib.contextmanager
def launched_job(
    requests: list[VendorRequest] | None, emulate: bool | None, timeout: float, nbytes: int
) -> Iterator[Job]:
    """A launcher has started this command for each rank."""
    place, address = launchers.place(), launchers.store_address()
    assert place is not None
    rank, size = place
    with _held_by_child(lambda: launchers.connect(timeout), None):  # `connect` has a deadline.
        store = TCPStore(*address, timeout=timedelta(seconds=timeout))
        (own,) = processes.in_children(
            [lambda: rank_layout.rank_in_job(requests, rank, size, emulate)], timeout
        )
        gather = gatherer(store, "selftest", rank, size, 3 * timeout)
        yield Job({rank: own}, size, address, gather, timeout, nbytes)
        # torchrun ends every rank when one fails, and rank 0 may take the store along.
        with contextlib.suppress(PeerLostError, DistError):
            gather("written", None)
            store.set(f"selftest/left/{rank}", "")
            if rank == 0:
                store.wait([f"selftest/left/{each}" for each in range(size)])


def _held_by_child(
    open_store: Callable[[], object], seconds: float | None
) -> contextlib.AbstractContextManager[object]:
    stores: list[object] = []
    return processes.kept_children([lambda: stores.append(open_store())], seconds)
