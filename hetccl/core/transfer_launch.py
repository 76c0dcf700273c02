"""Starts a send or receive that is staged whole, so that it needs no stream to wait for a peer."""

from collections.abc import Callable
from typing import NamedTuple

from hetccl.core.device_work import TransferWork
from hetccl.core.plan_cache import PlanCache, PreparedCall
from hetccl.core.work import Work
from hetccl.device.enqueue import Addresses, LaunchContext
from hetccl.device.mailbox import Channel, Loan, Offer
from hetccl.device.streams import FlagPair
from hetccl.device.transfer_buffers import Memory, TransferBuffer
from hetccl.device.transfer_copy import TransferCopy
from hetccl.device.vendor_comms import VendorComms
from hetccl.device.watchdog import WatchedGroup
from hetccl.engine import _native
from hetccl.engine.errors import VendorError
from hetccl.engine.program import Compiled
from hetccl.topology.planner.tuning import EAGER_BYTES


class _Route(NamedTuple):
    """How one message travels."""

    compiled: Compiled
    buffer: TransferBuffer
    """It has the flags and the events, and also the memory unless a peer lends that."""
    staging: int
    channel: Channel | None = None
    lent: Offer | None = None
    borrowed: Offer | None = None


class TransferLauncher:
    """Finds room for each of a group's messages, and starts the engine's part and the copy."""

    def __init__(
        self,
        native: _native.Group,
        plans: PlanCache,
        comms: VendorComms,
        watched: WatchedGroup,
        context: Callable[[FlagPair, bool], LaunchContext],
    ) -> None:
        self._native, self._plans, self._comms = native, plans, comms
        self._device, self._watched, self._context = comms.device, watched, context

    def goes_in_pieces(self, transfer: PreparedCall) -> bool:
        """Whether a blocking send or receive is cut up, which takes no memory beyond the pool.

        That makes a stream wait for the peer, as the caller's is about to do anyway.
        """
        is_large = transfer.call.nbytes > len(self._device.buffers.direct_transfers)
        return transfer.compiled.direct and is_large and self._channel(transfer) is None

    def start(
        self, prepared: PreparedCall, src: int, dst: int, held: object, callers: list[int]
    ) -> Work:
        channel = self._channel(prepared)
        if channel is None:
            work = self._submit(prepared, self._over_link(prepared), src, dst, held, callers)
        else:
            channel.mailbox.return_oldest()
            with channel.lock:
                route = self._agree_with_peer(prepared, channel)
                work = self._submit(prepared, route, src, dst, held, callers)
        if prepared.call.root == self._plans.rank:  # This rank is the sender.
            work.enqueue_copy()
        return work

    def _channel(self, transfer: PreparedCall) -> Channel | None:
        mailbox = self._plans.links.mailbox
        assert transfer.envelope is not None
        return mailbox.channel(*transfer.envelope[:2]) if mailbox else None

    def _over_link(self, prepared: PreparedCall, buffer: TransferBuffer | None = None) -> _Route:
        compiled = self._plans.compiled(prepared.call._replace(staged_whole=True))
        if buffer is None:
            preferred = Memory.EXPOSED if compiled.direct else Memory.PINNED
            buffer = self._device.transfer_buffers.take(prepared.call.nbytes, preferred)
        return _Route(compiled, buffer, buffer.start)

    def _agree_with_peer(self, prepared: PreparedCall, channel: Channel) -> _Route:
        """Take the peer's offer of a buffer or, if this end is the first, make one."""
        assert prepared.envelope is not None
        call, tag, buffers = prepared.call, prepared.envelope[2], self._device.transfer_buffers
        theirs = channel.peek(tag)
        if theirs is None:
            # A small send must end without its receive. If it finds no room, the link takes it.
            is_small_send = channel.sends and call.nbytes <= EAGER_BYTES
            buffer = buffers.take(call.nbytes, Memory.MAPPED if is_small_send else Memory.SHARED)
            ours = self._offer(buffer, tag, call.nbytes, channel.sends)
            theirs = channel.post(ours)
            if theirs is None and not ours.has_buffer:
                return self._over_link(prepared, buffer)
            if theirs is None:
                compiled = self._plans.shared_transfer(call, ours.is_acknowledged)
                return _Route(compiled, buffer, buffer.start, channel, lent=ours)
            buffers.give_back(buffer)
        # If the sizes differ, the engines fail the group, and say what each end stated.
        if theirs.has_buffer and theirs.nbytes == call.nbytes:
            staging = self._map(channel, theirs)
            compiled = self._plans.shared_transfer(call, theirs.is_acknowledged)
            route = _Route(compiled, buffers.take(0), staging, channel, borrowed=theirs)
        else:
            route = self._over_link(prepared)
        channel.accept(tag)  # It comes last, since a call that is refused must change nothing.
        return route

    def _map(self, channel: Channel, offer: Offer) -> int:
        """The address of the peer's buffer on this device."""
        try:
            return self._device.buffers.open(offer.handle) + offer.offset
        except VendorError:
            if channel.mailbox.has_left(channel.peer, grace=0):
                peer = self._comms.status.name(channel.peer)
                reason = f"{peer} died or left in the middle of a send or receive"
                self._comms.status.fail(_native.Cause.aborted, reason)
            raise

    def _offer(self, buffer: TransferBuffer, tag: int, nbytes: int, sends: bool) -> Offer:
        if buffer.memory is Memory.PINNED:
            return Offer(tag, nbytes)
        handle, offset = self._device.buffers.locate(buffer.start)
        is_acknowledged = sends and buffer.memory is Memory.SHARED
        return Offer(tag, nbytes, handle, offset, buffer.number, is_acknowledged)

    def _submit(
        self,
        prepared: PreparedCall,
        route: _Route,
        src: int,
        dst: int,
        held: object,
        callers: list[int],
    ) -> TransferWork:
        device, (compiled, buffer, staging, channel, lent, borrowed) = self._device, route
        try:
            for stream in callers:  # It has one array, and so one stream at most.
                device.runtime.record(buffer.posted, stream)
            base = buffer.reserve(compiled.span)
            flag_range = buffer.flags.flag_range(staging, base, compiled.span)
            operation = self._native.submit(
                compiled.program, 0, 0, prepared.envelope, flag_range, False
            )
        except BaseException as error:
            self._comms.status.fail_with(error)
            if lent is None:
                device.transfer_buffers.give_back(buffer)
            raise
        on_device = channel is not None or buffer.memory is not Memory.PINNED
        context = self._context(buffer.flags, on_device)
        addresses = Addresses(src, dst, 0, staging)
        copy = TransferCopy(context, self._watched, compiled, buffer, addresses, base, callers)
        if channel and lent:
            buffer.loan = Loan(channel, lent, operation)
        if channel and borrowed:
            copy.borrowed = channel, borrowed
        work = TransferWork(self._comms, operation, prepared.access, held, copy, callers)
        buffer.user = work
        return work
