"""The JSON messages that processes exchange once the handshake has authenticated both.

On a socket, a message follows its length. A note, which the engine carries over a link, is a
message that ends with a newline.
"""

import asyncio
import json
import socket
import struct
from typing import Any, NamedTuple

import msgspec

from hetccl.border import dial_errors, handshake

MALFORMED_MESSAGE_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    msgspec.ValidationError,
)
"""The errors that handling a message can raise if it is not JSON, or has the wrong shape."""

NOTE_END = b"\n"


class Framing(NamedTuple):
    """How messages are delimited on a socket. Both ends must use the same framing."""

    length: struct.Struct
    """The format of the length that goes before each message."""
    max_bytes: int
    """The size of the longest message that `receive` accepts."""


SHORT_FRAMING = Framing(struct.Struct("<H"), max_bytes=0xFFFF)
"""The framing of every connection except those of diagnosis, whose records are too long for it."""


def encode(message: object) -> str:
    """Return a message as one line of ASCII. Named tuples become arrays, and structs objects."""
    # msgspec's own encoder would space the text differently, and write infinities as null.
    return json.dumps(message, default=msgspec.to_builtins)


def decode(text: bytes) -> Any:
    """Return a message as built-in types. `msgspec.convert` can then check its shape."""
    return json.loads(text)


async def send(sock: socket.socket, message: object, framing: Framing = SHORT_FRAMING) -> None:
    text = encode(message).encode()
    await asyncio.get_running_loop().sock_sendall(sock, framing.length.pack(len(text)) + text)


async def receive(sock: socket.socket, framing: Framing = SHORT_FRAMING) -> Any:
    """Read one message. Raises `Refused` if it is too long, and `HungUp` if the peer hangs up."""
    header = await handshake.read(sock, framing.length.size)
    (length,) = framing.length.unpack(header)
    if length > framing.max_bytes:
        raise dial_errors.Refused(f"its message is over {framing.max_bytes >> 20} MiB")
    return decode(await handshake.read(sock, length))


def encode_note(topic: int, note: object) -> str:
    return encode([topic, note]) + NOTE_END.decode()


def decode_note(text: bytes) -> tuple[int, Any]:
    """Return the topic and the note."""
    topic, note = decode(text)
    return topic, note
