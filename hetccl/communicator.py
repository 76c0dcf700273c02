"""`Communicator`, the public face of a fixed group."""

import hashlib
from collections.abc import Iterable, Sequence
from operator import index
from typing import Any, Self

from hetccl.bootstrap import launchers
from hetccl.bootstrap.create import create_group, create_subgroup
from hetccl.bootstrap.rendezvous import Store
from hetccl.core import arguments
from hetccl.core.arguments import collective, reduction
from hetccl.core.group import Group, GroupOptions
from hetccl.core.work import Work
from hetccl.diagnosis import directory
from hetccl.engine.errors import UsageError
from hetccl.settings import DEFAULT_TIMEOUT


class Communicator:
    """A fixed group of ranks, of any vendors.

    Every rank calls the same collectives in the same order. Each call returns its `Work`, which
    has been waited for unless `async_op` is set. Arrays may have any shape and strides, and are
    taken in row-major order. After any error but `UsageError`, only `close` is of use.
    """

    def __init__(
        self, store: Store, rank: int, size: int, *, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        """Join the `size` ranks that share `store`. `timeout` bounds this, and each collective."""
        self._store, self._prefix = store, "hetccl"
        self._group = create_group(store, self._prefix, rank, size, GroupOptions(timeout))
        if rank == 0:
            directory.publish(store, [info.address for info in self._group.peer_infos])

    @classmethod
    def from_env(cls, *, timeout: float = DEFAULT_TIMEOUT) -> Self:
        """Join the job that torchrun or srun started, or that RANK and WORLD_SIZE describe."""
        return cls(*launchers.connect(timeout), timeout=timeout)

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def size(self) -> int:
        return self._group.size

    def all_reduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        async_op: bool = False,
        compress: str | None = None,
    ) -> Work:
        """Reduce every rank's `x`, into `out` or in place. All ranks get the same bits.

        `compress` is `"bf16"` or `"int8"` to round what crosses a border, or `"none"`. By default
        it follows HETCCL_COMPRESS.
        """
        out = x if out is None else out
        return self._group.call(x, out, async_op, (reduction, "all_reduce", op, compress))

    def reduce(
        self, x: Any, root: int = 0, op: str = "sum", *, out: Any = None, async_op: bool = False
    ) -> Work:
        """Like `all_reduce`, but only the root gets the result."""
        out = x if out is None else out
        return self._group.call(x, out, async_op, (collective, "reduce", op, index(root)))

    def broadcast(self, x: Any, root: int = 0, *, out: Any = None, async_op: bool = False) -> Work:
        """Copy the root's `x` to every rank's `out`, or to its `x`."""
        out = x if out is None else out
        return self._group.call(x, out, async_op, (collective, "broadcast", None, index(root)))

    def all_gather(self, out: Any, x: Any, *, async_op: bool = False) -> Work:
        """Block `r` of every `out` gets rank `r`'s `x`."""
        return self._group.call(x, out, async_op, (collective, "all_gather"))

    def reduce_scatter(
        self,
        out: Any,
        x: Any,
        op: str = "sum",
        *,
        async_op: bool = False,
        compress: str | None = None,
    ) -> Work:
        """Rank `r`'s `out` gets the reduction of block `r` of every `x`."""
        return self._group.call(x, out, async_op, (reduction, "reduce_scatter", op, compress))

    def gather(self, out: Any, x: Any, root: int = 0, *, async_op: bool = False) -> Work:
        """Block `r` of the root's `out` gets rank `r`'s `x`. Elsewhere `out` is ignored."""
        return self._group.call(x, out, async_op, (collective, "gather", None, index(root)))

    def scatter(self, out: Any, x: Any, root: int = 0, *, async_op: bool = False) -> Work:
        """Rank `r`'s `out` gets block `r` of the root's `x`. Elsewhere `x` is ignored."""
        return self._group.call(x, out, async_op, (collective, "scatter", None, index(root)))

    def all_to_all(
        self,
        out: Any,
        x: Any,
        out_counts: Sequence[int] | None = None,
        counts: Sequence[int] | None = None,
        *,
        async_op: bool = False,
    ) -> Work:
        """Block `s` of rank `r`'s `out` gets block `r` of rank `s`'s `x`.

        The counts give each block's elements. By default the blocks are equal.
        """
        sent = None if counts is None else tuple(map(index, counts))
        received = None if out_counts is None else tuple(map(index, out_counts))
        return self._group.call(x, out, async_op, (arguments.all_to_all, sent, received))

    def send(self, x: Any, dst: int, tag: int = 0, *, async_op: bool = False) -> Work:
        """Sends and receives with the same ranks and tag are matched in order."""
        return self._group.call(x, None, async_op, (arguments.send, index(dst), index(tag)))

    def recv(self, x: Any, src: int, tag: int = 0, *, async_op: bool = False) -> Work:
        """Receive into `x` the next message that `src` sends with this tag."""
        return self._group.call(None, x, async_op, (arguments.recv, index(src), index(tag)))

    def barrier(self, *, async_op: bool = False) -> Work:
        """Waiting for it blocks until every rank has finished its earlier collectives."""
        return self._group.call(None, None, async_op, (arguments.barrier,))

    def subgroup(self, ranks: Iterable[int], *, timeout: float | None = None) -> Self | None:
        """A new group of these ranks, numbered in this order. Other ranks get None at once."""
        members = [arguments.checked_rank(rank, self.size) for rank in ranks]
        if len(set(members)) != len(members):
            raise UsageError(f"the subgroup {members} lists a rank twice")
        if self.rank not in members:
            return None
        options = GroupOptions(self._group.status.timeout if timeout is None else timeout)
        digest = hashlib.sha256(str(members).encode()).hexdigest()[:16]
        sub = object.__new__(type(self))
        sub._store, sub._prefix = self._store, f"{self._prefix}/{digest}"
        sub._group = create_subgroup(self._group, sub._store, sub._prefix, members, options)
        return sub

    def counters(self) -> dict[str, Any]:
        """This rank's counters, by collective and by rail. Any thread may call it."""
        return self._group.counters()

    def abort(self) -> None:
        """Fail the group's collectives on every rank. Waits for no peer; any thread may call it."""
        self._group.abort("")

    def close(self) -> None:
        """Leave the group. Collectives that nobody has waited for are aborted after a second."""
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._group.abort(f"it raised {type(error).__name__}")
        self.close()


def communicator_for(group: Group) -> Communicator:
    """For hetccl's own layers: the collectives of a group that the layer has created itself.

    It has no store, so the layer makes any subgroup with `create_subgroup`.
    """
    comm = object.__new__(Communicator)
    comm._group = group
    return comm


def group_of(comm: Communicator) -> Group:
    """For hetccl's own layers: the group behind a communicator."""
    return comm._group
