"""Opens every connection: each end proves that it knows the listener's key.

The key is made of a secret that the listener publishes in the job's store, and of `HETCCL_TOKEN`.
The handshake's messages have fixed sizes. A `probe` ends before the dialler has proved anything.
"""

import asyncio
import hmac
import secrets
import socket
import struct
from enum import IntEnum

from hetccl.border.dial_errors import HungUp, OtherSecret, PeerOutOfFiles, Refused
from hetccl.border.tcp import delay, mtu

PROTOCOL = 5
"""The protocol's version.

It covers this handshake, the frames in engine/native/link/wire.hpp, `PeerInfo` and the plans.
"""

_MAGIC = b"hetccl"
_PROBE_MAGIC = b"hetccL"
_HELLO = struct.Struct("<6sHQQ16s")  # Magic, protocol, dialler, listener, nonce.
_REQUEST = struct.Struct("<BQ")  # Role, subject.
_NONCE_BYTES = 16
_PROOF_BYTES = 32
# A listener that turns a dialler away sends one of these in place of its nonce.
_NOT_HERE = b"another process."
OUT_OF_FILES = b"no descriptors.."


class Role(IntEnum):
    """What a connection is for. The dialler sends it with a number, the subject."""

    CONTROL = 0
    """Opens a link, whose id is the subject."""
    STRIPE = 1
    """Adds a connection to the attempt whose id is the subject."""
    RECONNECT = 9
    """Reconnects a rail of a link."""
    SHM = 2
    """Asks for the shared memory that the subject names."""
    PROBE = 3
    """Probes an RDMA rail."""
    RAIL_TEST = 4
    """Measures a rail. Only `hetccl doctor` answers."""
    DIAGNOSIS = 16
    """Asks for the process's record, or asks for or delivers the verdict on a timeout."""


def make_key(secret: str, token: str) -> bytes:
    return hmac.digest(secret.encode(), token.encode(errors="surrogateescape"), "sha256")


async def probe(sock: socket.socket, key: bytes, dialler: int, listener: int) -> None:
    """Check that the listener is at the other end, and that the path takes full packets."""
    loop = asyncio.get_running_loop()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    hello = _hello(_PROBE_MAGIC, dialler, listener)
    await loop.sock_sendall(sock, hello)  # In a packet of its own, which any path takes.
    await loop.sock_sendall(sock, mtu.PADDING)
    await _authenticate_listener(sock, key, hello)
    await mtu.exchange_padding(sock, delay.round_trip(sock))


def _hello(magic: bytes, dialler: int, listener: int) -> bytes:
    return _HELLO.pack(magic, PROTOCOL, dialler, listener, secrets.token_bytes(_NONCE_BYTES))


async def _authenticate_listener(sock: socket.socket, key: bytes, hello: bytes) -> bytes:
    """Return the transcript that the dialler must then sign."""
    nonce = await read(sock, _NONCE_BYTES)
    if nonce == _NOT_HERE:
        raise Refused("another process has that address")
    if nonce == OUT_OF_FILES:
        raise PeerOutOfFiles(
            "it has run out of file descriptors; raise `ulimit -n` for open files on its host"
        )
    proof = await read(sock, _PROOF_BYTES)
    if not hmac.compare_digest(proof, _proof(key, b"listener", hello + nonce)):
        raise OtherSecret("it has another secret; HETCCL_TOKEN must be the same on every rank")
    return hello + nonce


async def dial(
    sock: socket.socket, key: bytes, dialler: int, listener: int, role: Role, subject: int = 0
) -> None:
    """Run the dialler's side of the handshake, and wait until the listener accepts the role."""
    hello = _hello(_MAGIC, dialler, listener)
    await asyncio.get_running_loop().sock_sendall(sock, hello)
    transcript = await _authenticate_listener(sock, key, hello)
    request = _REQUEST.pack(role, subject)
    proof = _proof(key, b"dialler", transcript + request)
    await asyncio.get_running_loop().sock_sendall(sock, request + proof)
    await read(sock, 1)


async def answer(sock: socket.socket, key: bytes, listener: int) -> tuple[int, int, int]:
    """Run the listener's side. Returns the dialler's process id, the role and the subject."""
    hello = await read(sock, _HELLO.size)
    magic, protocol, dialler, wanted, _ = _HELLO.unpack(hello)
    if magic not in (_MAGIC, _PROBE_MAGIC):
        raise Refused("it is another program")
    if (protocol, wanted) != (PROTOCOL, listener):
        sock.send(_NOT_HERE)
        raise Refused("it is not looking for this process")
    nonce = secrets.token_bytes(_NONCE_BYTES)
    proof = _proof(key, b"listener", hello + nonce)
    if magic == _PROBE_MAGIC:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    await asyncio.get_running_loop().sock_sendall(sock, nonce + proof)
    if magic == _PROBE_MAGIC:
        await asyncio.get_running_loop().sock_sendall(sock, mtu.PADDING)
        await read(sock, len(mtu.PADDING))
        raise HungUp("it was only probing the path")
    request = await read(sock, _REQUEST.size)
    expected = _proof(key, b"dialler", hello + nonce + request)
    if not hmac.compare_digest(await read(sock, _PROOF_BYTES), expected):
        raise Refused("it does not have the job's secret")
    role, subject = _REQUEST.unpack(request)
    return dialler, role, subject


async def read(sock: socket.socket, nbytes: int) -> bytes:
    """Read exactly `nbytes` and never more, since the bytes that follow may be the engine's."""
    data = b""
    while len(data) < nbytes:
        more = await asyncio.get_running_loop().sock_recv(sock, nbytes - len(data))
        if not more:
            raise HungUp("it hung up; another program may have that address")
        data += more
    return data


async def wait_readable(sock: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(sock.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sock.fileno())


async def receive_fds(sock: socket.socket, count: int) -> list[int]:
    """Receive up to `count` descriptors, which come with the next byte."""
    await wait_readable(sock)
    _, fds, _, _ = socket.recv_fds(sock, 1, count, socket.MSG_CMSG_CLOEXEC)
    if not fds:
        raise Refused("it hung up, and does not offer its shared memory")
    return fds


def _proof(key: bytes, speaker: bytes, transcript: bytes) -> bytes:
    return hmac.digest(key, speaker + transcript, "sha256")
