"""Hands a link's connections to the engine: as they are over TCP, or as pipes in shared memory."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Sequence

from hetccl.border import handshake
from hetccl.engine import _native

_SILENCE_SECONDS = 8  # After which a host that has stopped answering is given up.
_UNSENT_BYTES = 256 << 10  # So that a slow rail holds little back from the fast ones.


async def hand_over(
    engine: _native.Engine,
    node: int,
    socks: Sequence[socket.socket],
    rdma: _native.Transport | None,
    dialled: bool,
) -> None:
    """The last word on the first socket, which then carries the control frames."""
    control = socks[0]
    with contextlib.ExitStack() as cleanup:
        if control.family != socket.AF_UNIX:
            memories = [-1] * len(socks)
            for sock in socks:
                _tune(sock, sock is control)
            control.send(b"!") if dialled else await handshake.read(control, 1)
        else:
            count = len(socks)
            memories = _make_memories(count) if dialled else await handshake.take(control, count)
            for memory in memories:
                cleanup.callback(os.close, memory)
            if dialled:
                socket.send_fds(control, [b"!"], memories)
        first, *rest = ((s.detach(), m, dialled) for s, m in zip(socks, memories, strict=True))
        engine.attach(node, first, rdma or _native.stripes(rest))


def _make_memories(count: int) -> list[int]:
    """They have no name in /dev/shm, and cannot be shrunk under the other end."""
    flags = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING
    memories = [os.memfd_create("hetccl-pipe", flags) for _ in range(count)]
    for memory in memories:
        os.ftruncate(memory, _native.PIPE_BYTES)
        fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return memories


def _tune(sock: socket.socket, is_control: bool) -> None:
    options = {socket.TCP_NODELAY: 1}
    if is_control:
        # A paused peer's kernel still answers these, so only a lost host or path trips them.
        # They stop while data is outstanding, and then the engine watches instead.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options[socket.TCP_KEEPIDLE] = options[socket.TCP_KEEPINTVL] = 1
        options[socket.TCP_KEEPCNT] = _SILENCE_SECONDS - 1
    else:
        with contextlib.suppress(OSError):  # Some sandboxes lack it, and it is only tuning.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    for option, value in options.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
