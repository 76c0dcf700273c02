"""Pairs this process's RDMA ports with a peer's, by trying a write of full packets between them."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from hetccl.border import handshake, messages
from hetccl.border.rdma.ports import (
    SHORT_TIMEOUT,
    TEST_BYTES,
    PortInfo,
    PortPairs,
    RdmaPort,
    Unusable,
    verbs,
)
from hetccl.border.rdma.selection import Rdma
from hetccl.border.tcp.rails import Rail, error_text, try_rails

_RETRY_SECONDS = 3.0  # While no rail has been found, the probes start again for this long.
_PAUSE_SECONDS = 0.25
_WRITE_SECONDS = 10.0

Connect = Callable[[], Awaitable[socket.socket]]
"""Such a function opens a connection to the peer's `answer`."""


async def pair_ports(rdma: Rdma, theirs: Sequence[PortInfo], connect: Connect) -> PortPairs:
    """Find the RDMA rails, with each port in at most one. Raises `Unusable` if there is none."""
    port_infos = {port_info.nic: port_info for port_info in theirs}
    # Hosts that are built alike list the two ports of a rail at the same index.
    aligned: list[Rail] = []
    crossed: list[Rail] = []
    for our_index, port in enumerate(rdma.ports.values()):
        for their_index, port_info in enumerate(theirs):
            if port_info.layer != port.hca.layer:
                continue
            rail = Rail(
                ip=port_info.nic,  # `try_rails` keys its errors by this.
                port=0,
                gbps=min(port_info.gbps, port.hca.gbps),
                remote_nic=port_info.nic,
                local_nic=port.hca.name,
            )
            if our_index == their_index:
                aligned.append(rail)
            else:
                crossed.append(rail)
    if not aligned and not crossed:
        ours = next(iter(rdma.ports.values())).hca.layer
        raise Unusable(
            f"one end has {ours} and the other {theirs[0].layer}, which cannot talk",
            "put both on one fabric, or set HETCCL_TRANSPORT=tcp",
        )

    def attempt(rail: Rail) -> Awaitable[None]:
        return probe(rdma.ports[rail.local_nic], port_infos[rail.remote_nic], connect)

    errors: dict[str, BaseException] = {}
    # Finding an address can time out, and a job's start can lose packets. TCP would be for good.
    deadline = time.monotonic() + _RETRY_SECONDS
    while True:
        rails = await try_rails(aligned, [], attempt, errors, grace=None)
        rails = await try_rails(crossed, rails, attempt, errors, grace=None)
        if rails or time.monotonic() > deadline:
            break
        await asyncio.sleep(_PAUSE_SECONDS)
    if not rails:
        tried = ", ".join(f"{nic} ({error_text(why)})" for nic, why in errors.items())
        raise Unusable(
            f"no RDMA port reaches {tried}",
            "run `hetccl doctor` on both hosts, and check HETCCL_IB_HCA, NCCL_IB_GID_INDEX and "
            "the switches' MTU",
        )
    return [(rail.local_nic, port_infos[rail.remote_nic]) for rail in rails]


async def probe(port: RdmaPort, theirs: PortInfo, connect: Connect) -> None:
    """Try a write from one port to another. Raises `OSError` unless it gets through."""
    queue_pair = verbs().Probe(port.native)
    with await connect() as sock:
        await messages.send(sock, [theirs.nic, port.info, queue_pair.name])
        reply = await messages.receive(sock)
        if isinstance(reply, str):
            raise ConnectionError(f"at its end, {reply}")
        name, address, key = reply
        await _run_blocking(queue_pair.connect, port.path_to(theirs, **SHORT_TIMEOUT), name)
        source, times = port.test_address, 1
        await _run_blocking(
            queue_pair.write, source, TEST_BYTES, address, key, times, _WRITE_SECONDS
        )


async def answer(rdma: Rdma, sock: socket.socket) -> None:
    """Connect a queue pair for the peer's `probe`, and keep it until the peer hangs up."""
    request = await messages.receive(sock)
    nic, port_info, name = msgspec.convert(request, tuple[str, PortInfo, tuple[int, int]])
    port = rdma.ports[nic]
    try:
        queue_pair = verbs().Probe(port.native)
        await _run_blocking(queue_pair.connect, port.path_to(port_info, **SHORT_TIMEOUT), name)
        key = queue_pair.admit(port.test_address + TEST_BYTES, TEST_BYTES)
    except OSError as error:
        await messages.send(sock, str(error))
        return
    await messages.send(sock, [queue_pair.name, port.test_address + TEST_BYTES, key])
    await handshake.wait_readable(sock)


async def _run_blocking(call: Callable[..., None], *arguments: object) -> None:
    """Run a call that can block for a second, off the event loop's thread."""
    try:
        done = asyncio.get_running_loop().run_in_executor(None, call, *arguments)
    except RuntimeError:  # The interpreter is exiting, and its last transfer needs this link.
        call(*arguments)
    else:
        await done
