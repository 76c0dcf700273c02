"""Turns the device's steps of a schedule into calls of the vendor's library and runtime."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from hetccl.device.device import Device
from hetccl.device.streams import FlagPair, SecondStream
from hetccl.engine.program import OnSecondStream, StreamStep, WaitFlag, WaitStream, WriteFlag
from hetccl.engine.schedule import (
    Combine,
    Copy,
    Decode,
    Encode,
    Exchange,
    Primitive,
    Pull,
    Region,
    Space,
    VendorCall,
)
from hetccl.topology.group_topology import Island
from hetccl.vendors.base import Direction, Transfer, VendorComm
from hetccl.vendors.replay import in_python, replayed


class Addresses(NamedTuple):
    """Where each `Space` of a schedule starts."""

    src: int
    dst: int
    scratch: int
    staging: int


class LaunchContext(NamedTuple):
    """What stays the same from one run of a schedule to the next."""

    device: Device
    island: Island
    rank: int
    comms: Mapping[tuple[int, ...], VendorComm]
    stagings: Mapping[int, int]
    """By rank, the address of each peer's staging that this device can read by IPC."""
    flags: FlagPair
    direct: bool
    """Whether the staging is in device memory."""
    second: SecondStream

    def enqueue(
        self, steps: Iterable[StreamStep], addresses: Addresses, base: int, stream: int
    ) -> None:
        """Puts the steps on the stream, with flag values above `base`."""
        _Enqueuer(self, addresses).enqueue(steps, base, stream)

    def record(self, steps: Sequence[StreamStep]) -> Callable[[int, int, int, int, int, int], None]:
        """A function that does the same as `enqueue`, but most of it natively."""

        def enqueue(src: int, dst: int, scratch: int, staging: int, base: int, stream: int) -> None:
            self.enqueue(steps, Addresses(src, dst, scratch, staging), base, stream)

        replay = replayed(enqueue)
        if not any(isinstance(step, OnSecondStream) for step in steps):
            return replay

        def replay_both(*values: int) -> None:
            try:
                replay(*values)
            except BaseException:  # The launch must not end before what is on the second stream.
                self.second.precede(values[-1])
                raise

        return replay_both


class _Enqueuer:
    """Makes the vendor's calls for one run of a schedule."""

    def __init__(self, context: LaunchContext, addresses: Addresses) -> None:
        self._context = context
        self._device, self._island = context.device, context.island
        self._bases = addresses

    def enqueue(self, steps: Iterable[StreamStep], base: int, stream: int) -> None:
        runtime, at, flags = self._device.runtime, self._at, self._context.flags
        for step in steps:
            match step:
                case VendorCall():
                    self._call(step, stream)
                case OnSecondStream(action):
                    self.enqueue([action], base, self._context.second.handle)
                case WaitStream(second_waits=True):
                    self._context.second.follow(stream)
                case WaitStream(second_waits=False):
                    self._context.second.precede(stream)
                case WaitFlag(value):
                    runtime.wait_flag(flags.host_flag, base + value, stream)
                case WriteFlag(value):
                    runtime.write_flag(flags.device_flag, base + value, stream)
                case Copy(dst, src):
                    direct = self._context.direct
                    direction = Direction.ON_DEVICE if direct else _direction(dst, src)
                    runtime.copy(at(dst), at(src), src.nbytes, direction, stream)
                case Pull(dst, peer, src):
                    theirs = self._context.stagings[peer] + src.offset
                    runtime.copy(at(dst), theirs, src.nbytes, Direction.ON_DEVICE, stream)
                case Combine():
                    self._combine(step, stream)
                case Encode(dst, src, codec, work, seed):
                    encode = self._device.elementwise.encode
                    in_python(encode, at(dst), at(src), src.nbytes, codec, at(work), seed, stream)
                case Decode(dst, src, codec, work):
                    decode = self._device.elementwise.decode
                    in_python(decode, at(dst), at(src), dst.nbytes, codec, at(work), stream)
                case Exchange(sends, recvs) if sends or recvs:
                    in_python(self._exchange, step, stream, *(at(r) for _, r in (*sends, *recvs)))

    def _at(self, region: Region) -> int:
        return self._bases[region.space] + region.offset

    def _exchange(self, step: Exchange, stream: int, *addresses: int) -> None:
        ranks = self._island.communicator(self._context.rank, step.on_border)
        ends = zip((*step.sends, *step.recvs), addresses, strict=True)
        both = [Transfer(ranks.index(peer), at, region.nbytes) for (peer, region), at in ends]
        sends, recvs = both[: len(step.sends)], both[len(step.sends) :]
        self._context.comms[ranks].exchange(sends, recvs, stream)

    def _call(self, call: VendorCall, stream: int) -> None:
        members = self._island.communicator(self._context.rank, call.on_border)
        comm, how = self._context.comms[members], call.how
        # Libraries want a valid address even for the side that a rank has no part in.
        dst, src = call.dst if call.dst.nbytes else call.src, call.src
        root = 0 if call.root is None else members.index(call.root)
        if call.primitive is Primitive.BROADCAST:
            comm.broadcast(self._at(dst), dst.nbytes, root, stream)
        elif how is None:
            comm.all_gather(self._at(dst), self._at(src), src.nbytes, stream)
        elif call.primitive is Primitive.REDUCE:
            comm.reduce(self._at(dst), self._at(src), src.nbytes, how, root, stream)
        elif call.primitive is Primitive.REDUCE_SCATTER:
            comm.reduce_scatter(self._at(dst), self._at(src), dst.nbytes, how, stream)
        else:
            comm.all_reduce(self._at(dst), self._at(src), src.nbytes, how, stream)

    def _combine(self, step: Combine, stream: int) -> None:
        elementwise, dst, nbytes = self._device.elementwise, self._at(step.dst), step.dst.nbytes
        total = self._at(step.sources[0])
        for source in step.sources[1:]:
            in_python(elementwise.combine, dst, total, self._at(source), nbytes, step.how, stream)
            total = dst
        if step.divisor != 1:
            in_python(elementwise.divide, dst, total, nbytes, step.how.dtype, step.divisor, stream)


def _direction(dst: Region, src: Region) -> Direction:
    if dst.space is Space.STAGING:
        return Direction.TO_HOST
    return Direction.TO_DEVICE if src.space is Space.STAGING else Direction.ON_DEVICE
