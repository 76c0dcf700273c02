"""Asks a peer that this process cannot dial, as behind a firewall, to dial this process instead.

The request goes over the links that exist, and each process passes it on once.
"""

import secrets
import time
from collections.abc import Callable
from typing import Any

import msgspec

from hetccl.border.address import PeerAddress
from hetccl.border.links import Links

_TOPIC = -1  # A group's topic is never negative.
_MEMORY_SECONDS = 10.0
_MAX_REMEMBERED = 2048  # So that all who miss a dead host cannot swamp the links.


class DialBackRequests:
    """Sends, passes on and obeys those requests, on the listener's thread."""

    def __init__(
        self, links: Links, own: PeerAddress, dial: Callable[[PeerAddress], object]
    ) -> None:
        self._links, self._own, self._dial = links, own, dial
        self._seen: dict[int, float] = {}
        links.note_handlers[_TOPIC] = self._on_request

    def request(self, peer: PeerAddress) -> None:
        self._on_request(self._own.process_id, [secrets.randbits(63), peer.process_id, self._own])

    def _on_request(self, sender: int, note: Any) -> None:
        request_id, wanted = msgspec.convert(note[:2], tuple[int, int])
        if not self._is_new(request_id):
            return
        if wanted == self._own.process_id:
            self._dial(msgspec.convert(note[2], PeerAddress))
            return
        linked = self._links.monitors
        for process_id in [wanted] if wanted in linked else linked.keys() - {sender}:
            self._links.send_note(process_id, _TOPIC, note)

    def _is_new(self, request_id: int) -> bool:
        now = time.monotonic()
        while self._seen and now > self._seen[oldest := next(iter(self._seen))] + _MEMORY_SECONDS:
            del self._seen[oldest]
        if request_id in self._seen or len(self._seen) >= _MAX_REMEMBERED:
            return False
        self._seen[request_id] = now
        return True
