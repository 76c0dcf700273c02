"""The collectives of one view's fixed group, as the elastic protocol needs them."""

import json
from typing import Any

import numpy as np

from hetccl import json_messages
from hetccl.communicator import communicator_for
from hetccl.core.group import Group
from hetccl.core.work import Work

_LENGTH_DIGITS, _SHORT_BYTES = 10, 256


class ViewCommunicator:
    """A call returns once the device has run it, since only then may this rank vote to commit."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.rank, self.size = group.rank, group.size
        self._comm = communicator_for(group)
        # An asynchronous call runs on the group's own stream. So after a failure, the caller's
        # stream is free, and the group's shows whether the vendor's communicator is idle.
        self._async_op = group.device is not None

    def all_reduce(
        self, x: Any, op: str = "sum", *, out: Any = None, compress: str | None = None
    ) -> None:
        self._finish(
            self._comm.all_reduce(x, op, out=out, compress=compress, async_op=self._async_op)
        )

    def reduce(self, x: Any, root: int, op: str, *, out: Any) -> None:
        self._finish(self._comm.reduce(x, root, op, out=out, async_op=self._async_op))

    def broadcast(self, x: Any, root: int, *, out: Any) -> None:
        self._finish(self._comm.broadcast(x, root, out=out, async_op=self._async_op))

    def all_gather(self, out: Any, x: Any) -> None:
        self._finish(self._comm.all_gather(out, x, async_op=self._async_op))

    def reduce_scatter(self, out: Any, x: Any, op: str, compress: str | None) -> None:
        self._finish(
            self._comm.reduce_scatter(out, x, op, compress=compress, async_op=self._async_op)
        )

    def send(self, x: Any, dst: int) -> None:
        self._finish(self._comm.send(x, dst, async_op=self._async_op))

    def recv(self, x: Any, src: int) -> None:
        self._finish(self._comm.recv(x, src, async_op=self._async_op))

    def send_json(self, value: object, dst: int) -> None:
        json_messages.send_json(self._comm, value, dst)

    def recv_json(self, src: int) -> Any:
        return json_messages.recv_json(self._comm, src)

    def all_gather_json(self, value: object) -> list[Any]:
        """Every rank's value. If all are short, that takes one collective."""
        text = json.dumps(value, separators=(",", ":")).encode()
        message = b"%0*d%s" % (_LENGTH_DIGITS, len(text), text)
        rows = self._all_gather_bytes(message, _SHORT_BYTES)
        longest = _LENGTH_DIGITS + max(int(row[:_LENGTH_DIGITS]) for row in rows)
        if longest > _SHORT_BYTES:
            rows = self._all_gather_bytes(message, 1 << longest.bit_length())
        return [json.loads(row[_LENGTH_DIGITS:]) for row in rows]

    def start_all_reduce(self, x: Any, compress: str | None) -> Work:
        """Starts a sum in place, and returns at once."""
        return self._comm.all_reduce(x, async_op=True, compress=compress)

    def start_broadcast(self, x: Any) -> Work:
        """Starts to copy the first rank's `x`, and returns at once."""
        return self._comm.broadcast(x, 0, async_op=True)

    def _all_gather_bytes(self, message: bytes, nbytes: int) -> list[bytes]:
        """Each rank's message is cut off, or padded with spaces, to that length."""
        rows = np.empty((self.size, nbytes), np.uint8)
        self.all_gather(rows, np.frombuffer(message[:nbytes].ljust(nbytes), np.uint8))
        return [row.tobytes() for row in rows]

    def _finish(self, work: Work) -> None:
        if self._async_op:
            work.synchronize()
            self.group.pending.release_finished()  # Or its arrays would last into the next call.
