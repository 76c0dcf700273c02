"""Decides when this process dials a peer, and when it gives up. Either end may make the link."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from weakref import WeakValueDictionary

from hetccl.border.address import PeerAddress
from hetccl.border.dial_back import DialBackRequests
from hetccl.border.dial_errors import Refused
from hetccl.border.links import Links
from hetccl.border.tcp.mtu import BlackHole
from hetccl.border.tcp.rails import Rail
from hetccl.engine._native import Engine
from hetccl.engine.exhaustion import explain_exhaustion

_RETRY_SECONDS = 0.02
_OUTAGE_RETRY_SECONDS = 0.2
_DIAL_BACK_SECONDS = 3.0  # A peer that was asked to dial has this long, and is then asked again.
_OPENING_SECONDS = 30.0


class _Peer:
    """What the dials to one process share. It lasts only as long as they do."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.linked = asyncio.Event()


class Dialler:
    """Tries a peer until there is a link. Its coroutines run on the listener's thread."""

    def __init__(
        self,
        engine: Engine,
        links: Links,
        own: PeerAddress,
        find_rails: Callable[[PeerAddress], Awaitable[list[Rail]]],
        open_link: Callable[[PeerAddress, list[Rail]], Awaitable[None]],
        outage_seconds: float,
    ) -> None:
        """`open_link` tries once to make a link over the rails."""
        self.outage_seconds = outage_seconds
        self._engine, self._own = engine, own
        self._find_rails, self._open_link = find_rails, open_link
        self._peers: WeakValueDictionary[int, _Peer] = WeakValueDictionary()
        self._calling: set[int] = set()
        self._opening: set[int] = set()
        """Those of `_calling` that have answered a probe."""
        self._answering: set[int] = set()
        self._open_networks = {own.network}
        """The hosts that this process has reached. No firewall explains a refusal by those."""
        self._dial_back_requests = DialBackRequests(links, own, self._dial_back)
        self._tasks: set[asyncio.Task[None]] = set()

    async def link(self, peer: PeerAddress, seconds: float, delay: float, may_ask: bool) -> None:
        """Return once there is a link. Raises `OSError` if the peer is not reached in `seconds`.

        A link that is being opened is waited for beyond that, since its peer has answered. With
        `may_ask`, a peer on a host that has never been reached is asked to dial instead.
        """
        process_id = peer.process_id
        if self._engine.connected(process_id):
            return
        shared = self._peers.setdefault(process_id, _Peer())
        shared.linked.clear()
        linked = asyncio.create_task(shared.linked.wait())
        dialling = asyncio.create_task(self._keep_dialling(peer, shared, delay, may_ask))
        try:
            timeout = delay + seconds
            while True:
                done, _ = await asyncio.wait(
                    [dialling, linked], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
                )
                if done:
                    break
                if not self._is_opening(process_id):
                    raise TimeoutError
                timeout = _OUTAGE_RETRY_SECONDS
            error = dialling.exception() if dialling.done() else None
            if error and not linked.done():
                raise error
        finally:
            linked.cancel()
            dialling.cancel()

    def on_linked(self, process_id: int) -> None:
        if shared := self._peers.get(process_id):
            shared.linked.set()

    def may_answer(self, process_id: int) -> bool:
        """If two processes dial each other at once, the dial from the lower process id goes on."""
        own_dial_wins = self._own.process_id < process_id and process_id in self._calling
        return self._is_free(process_id) and not own_dial_wins

    def answering(self, process_id: int) -> contextlib.AbstractContextManager[None]:
        return _listed(self._answering, process_id)

    def _is_free(self, process_id: int) -> bool:
        return process_id not in self._answering and not self._engine.attached(process_id)

    def _is_opening(self, process_id: int) -> bool:
        return process_id in self._opening or process_id in self._answering

    async def _keep_dialling(
        self, peer: PeerAddress, shared: _Peer, delay: float, may_ask: bool
    ) -> None:
        await asyncio.sleep(delay)
        deadline = time.monotonic() + self.outage_seconds
        asked_at, black_holes = None, 0
        async with shared.turn:
            while not self._engine.connected(peer.process_id):
                try:
                    await self._dial(peer)
                except OSError as error:
                    may_be_firewall = may_ask and peer.network not in self._open_networks
                    black_holes += isinstance(error, BlackHole)
                    if _is_final(error, may_be_firewall) or black_holes > 1:
                        raise
                    now = time.monotonic()
                    if may_be_firewall and not black_holes:
                        if asked_at is None:  # A dial that was dropped has used up all the time.
                            deadline = max(
                                deadline, now + min(_DIAL_BACK_SECONDS, self.outage_seconds)
                            )
                        if asked_at is None or now > asked_at + _DIAL_BACK_SECONDS:
                            asked_at = now
                            self._dial_back_requests.request(peer)
                    if now > deadline and not self._is_opening(peer.process_id):
                        raise
                    await asyncio.sleep(_OUTAGE_RETRY_SECONDS)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _dial(self, peer: PeerAddress) -> None:
        """Try once. A peer declines if it is dialling too, or still has the last link."""
        if not self._is_free(peer.process_id):
            return
        rails = [] if self._own.shares_memory_with(peer) else await self._find_rails(peer)
        self._open_networks.add(peer.network)
        if not self._is_free(peer.process_id):
            return
        with _listed(self._calling, peer.process_id):
            if not rails:  # It has not been probed, so only the caller knows how long it may take.
                await self._open_link(peer, rails)
                return
            with _listed(self._opening, peer.process_id):
                async with asyncio.timeout(_OPENING_SECONDS):
                    await self._open_link(peer, rails)

    def _dial_back(self, peer: PeerAddress) -> None:
        async def call() -> None:
            with contextlib.suppress(OSError):  # The peer, which needs the link, will say so.
                await self.link(peer, self.outage_seconds, delay=0, may_ask=False)

        task = asyncio.create_task(call())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _is_final(error: OSError, may_be_firewall: bool) -> bool:
    """A host that refuses has no such process any more, unless it refuses everything."""
    is_refused = isinstance(error, ConnectionRefusedError) and not may_be_firewall
    return is_refused or isinstance(error, Refused) or bool(explain_exhaustion(error))


@contextlib.contextmanager
def _listed(process_ids: set[int], process_id: int) -> Iterator[None]:
    process_ids.add(process_id)
    try:
        yield
    finally:
        process_ids.remove(process_id)
