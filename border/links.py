"""Keeps a process's links, and passes the engine's events to their monitors and note handlers.

A note is a control message that the engine carries over a link, apart from any collective.
"""

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from hetccl.border import messages
from hetccl.border.health import RailReport
from hetccl.border.link_monitor import LinkMonitor
from hetccl.border.listener import Listener
from hetccl.border.rdma import counters
from hetccl.border.rdma.hcas import Hca
from hetccl.border.tcp import delay
from hetccl.engine._native import Engine

_log = logging.getLogger("hetccl")
_NOTE_CHUNK_BYTES = 64 << 10  # The engine takes no more of a note at once.

NoteHandler = Callable[[int, Any], None]
"""A note's handler takes the sender's process id and the note."""


class Links:
    """Runs the monitor of each open link, and sends and receives notes over the links."""

    def __init__(self, engine: Engine, listener: Listener) -> None:
        self._engine = engine
        self.monitors: dict[int, LinkMonitor] = {}
        """The monitor of each open link, by the peer's process id."""
        self.note_handlers: dict[int, NoteHandler] = {}
        """The handler of each topic. Handlers are called on the listener's thread."""
        self.rdma_changes = 0
        """The number of times that a link has lost its last RDMA rail, or regained its first."""
        self._by_link_id: dict[int, LinkMonitor] = {}
        self._partial_notes: dict[int, bytes] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        listener.watch(engine.notes_fd, self._on_engine_events)

    def add(
        self, monitor: LinkMonitor, link_id: int, *background: Coroutine[Any, Any, None]
    ) -> None:
        """Run a link's monitor and the `background` coroutines, until the link closes."""

        async def run() -> None:
            tasks = [asyncio.create_task(coroutine) for coroutine in background]
            try:
                await monitor.run()
            finally:
                for task in tasks:
                    task.cancel()
                del self._by_link_id[link_id]
                self._partial_notes.pop(monitor.process_id, None)
                if self.monitors.get(monitor.process_id) is monitor:
                    del self.monitors[monitor.process_id]

        self.monitors[monitor.process_id] = monitor
        self._by_link_id[link_id] = monitor
        monitor.on_rdma_change = self._count_rdma_change
        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def set_round_trip(self, monitor: LinkMonitor, round_trip: float) -> None:
        """If the link is a long one over TCP, this lets the peer send without grants."""
        monitor.round_trip = round_trip
        if any(rail.transport != "tcp" for rail in monitor.rails):
            return
        budget = delay.PUSH_BUDGET - sum(other.push_credit for other in self.monitors.values())
        gbps = sum(rail.gbps for rail in monitor.rails)
        monitor.push_credit = delay.push_credit(gbps, round_trip, budget)
        if monitor.push_credit:
            monitor.link.add_push_credit(monitor.push_credit)

    def find(self, link_id: int) -> LinkMonitor | None:
        return self._by_link_id.get(link_id)

    def is_interrupted(self, process_id: int) -> bool:
        """Whether there is a link to that process, and none of its rails works at the moment."""
        monitor = self.monitors.get(process_id)
        if monitor is None:
            return False
        broken = [monitor.is_broken(index) for index in range(len(monitor.link.rails()))]
        return bool(broken) and all(broken)

    def reports(self) -> list[RailReport]:
        monitors = list(self.monitors.values())  # The listener's thread may change the dict.
        return [report for monitor in monitors for report in monitor.reports()]

    def send_note(self, process_id: int, topic: int, note: object) -> None:
        """Send a note, from the listener's thread.

        Notes arrive reliably and in order, for as long as the link lasts.
        """
        text = messages.encode_note(topic, note)
        for start in range(0, len(text), _NOTE_CHUNK_BYTES):
            self._engine.send_note(process_id, text[start : start + _NOTE_CHUNK_BYTES])

    def _count_rdma_change(self) -> None:
        self.rdma_changes += 1

    def _on_engine_events(self) -> None:
        """Each event is a chunk of a note, or is empty if the link's state has changed."""
        for process_id, chunk in self._engine.take_notes():
            if chunk:
                text = self._partial_notes.pop(process_id, b"") + chunk
                if text.endswith(messages.NOTE_END):
                    self._dispatch_note(process_id, text)
                else:
                    self._partial_notes[process_id] = text
            elif monitor := self.monitors.get(process_id):
                monitor.wake()

    def _dispatch_note(self, process_id: int, text: bytes) -> None:
        try:
            topic, note = messages.decode_note(text)
            if handler := self.note_handlers.get(topic):
                handler(process_id, note)
        except messages.MALFORMED_MESSAGE_ERRORS:  # The remaining events must still be handled.
            _log.warning("dropped a malformed note", exc_info=True)


def cached_port_status(hca: Hca) -> counters.PortStatus:
    """Read a port's status at most once a second, for all links together.

    Reading a counter can take a command to the NIC's firmware.
    """
    return _port_status_during(hca, int(time.monotonic()))


@functools.lru_cache(64)
def _port_status_during(hca: Hca, second: int) -> counters.PortStatus:
    return counters.read_status(hca)
