"""A fixed group of ranks: the internal API of every layer above the core."""

import contextlib
import ctypes
import functools
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from hetccl.core.arguments import Caller
from hetccl.core.arrays import is_itself
from hetccl.core.device_launch import DeviceLauncher
from hetccl.core.peer_links import PeerLinks
from hetccl.core.plan_cache import PlanCache, PreparedCall, Rewrite
from hetccl.core.process import ProcessContext
from hetccl.core.work import FINISHED, WAIT_SLICE, PendingWork, Work
from hetccl.device.vendor_comms import VendorComms
from hetccl.diagnosis.group_recorder import GroupRecorder
from hetccl.engine._native import Cause, Operation, array_signature
from hetccl.engine.errors import HetcclError, UsageError
from hetccl.engine.failures import RankNames
from hetccl.engine.program import consistency_program, probe_program
from hetccl.engine.status import GroupStatus
from hetccl.islands.peer_info import PeerInfo
from hetccl.rebalance.rebalancer import Rebalancer, has_choice_of_rails
from hetccl.topology import tree
from hetccl.topology.group_topology import GroupTopology

_MAX_TIMEOUT = 365 * 24 * 3600.0
_CLOSE_GRACE_SECONDS = 1.0  # How long closing waits for collectives that nobody has waited for.


class GroupOptions(NamedTuple):
    timeout: float
    """In seconds, for creating the group and for each call."""
    epoch: int = 0
    """Tells apart the groups that an elastic job has over time."""
    reuses_vendor_comms: bool = False
    """Whether the vendor's communicators may outlive the group. See `VendorComms`."""
    rewrite: Rewrite | None = None
    job_ranks: Sequence[int] = ()
    """The members' ranks in the job, by which errors name them, if the group is a part of it."""
    on_host: bool = False
    """Whether the group leaves the device alone. Its peer infos must then be of `cpu` ranks."""


class SharedMemory(NamedTuple):
    """The segment of a `cpu` island. Other islands, and one of a single rank, have none."""

    fd: int = -1
    slot_bytes: int = 0


def checked_timeout(seconds: float) -> float:
    if not seconds > 0:
        raise UsageError(f"the timeout is {seconds}; give a number of seconds above 0")
    return min(seconds, _MAX_TIMEOUT)


class Group:
    """One rank's side of a fixed group. `hetccl.bootstrap` creates it.

    `Communicator`, the torch backend, the elastic layer and the commands use its methods and
    attributes, and nothing below them. It starts calls, and leaves every other job to a part:

    - `status` has the timeout and the failure.
    - `plans` turns a call into a compiled plan.
    - `links` has the connections to the other ranks.
    - `vendor_comms` has the vendor's communicators and the streams, on a rank with a device.
    - `pending` keeps the arrays of unfinished calls alive.
    - `recorder` gives the group's flight record.
    - `native` is the engine's side of the group.
    """

    def __init__(
        self,
        process: ProcessContext,
        peer_infos: Sequence[PeerInfo],
        topology: GroupTopology,
        rank: int,
        shm: SharedMemory,
        options: GroupOptions,
    ) -> None:
        self.rank, self.size = rank, topology.size
        self.topology, self.peer_infos = topology, peer_infos
        self.island = topology.island_of[rank]
        self.device = device = None if options.on_host else process.device
        self.slot_bytes = shm.slot_bytes
        self._process = process
        self._caller = Caller(rank, self.size, device, process.settings.compress)
        self._unusable_reason = ""
        self.native = process.engine.open(
            id=peer_infos[0].nonce,
            epoch=options.epoch,
            rank=rank,
            process_ids=[info.address.process_id for info in peer_infos],
            island=self.island.ranks,
            shm_fd=shm.fd,
            slot_bytes=shm.slot_bytes,
            timeout=options.timeout,
            **tree.position_of(topology, rank)._asdict(),
        )
        names = RankNames(options.job_ranks, [info.host for info in peer_infos])
        self.recorder = GroupRecorder(
            self.native, peer_infos, options.epoch, rank, self.island.ranks[0], names
        )
        explain = functools.partial(process.hang_diagnosis.error, self.recorder)
        self.status = GroupStatus(self.native, options.timeout, explain, names)
        linked = tree.neighbours(topology, rank)
        self.links = PeerLinks(
            self.native, process.connections, peer_infos, linked, options.timeout
        )
        rebalancer = None if options.on_host else self._new_rebalancer(options.epoch)
        self.plans = PlanCache(
            topology, rank, self.links, rebalancer, device is not None, options.rewrite
        )
        self.pending = PendingWork()
        self.vendor_comms: VendorComms | None = None
        self._launcher: DeviceLauncher | None = None
        if device:
            self.vendor_comms = VendorComms(
                device, device.open_streams(), self.status, options.reuses_vendor_comms
            )
            self._launcher = DeviceLauncher(self.native, self.plans, self.vendor_comms)
        process.add_group(self)
        process.recorder.add(self.recorder)

    def _new_rebalancer(self, epoch: int) -> Rebalancer | None:
        if not has_choice_of_rails(self.topology, self.peer_infos):
            return None
        return Rebalancer(
            self._process.connections,
            self.status,
            self.peer_infos,
            self.topology,
            self.rank,
            topic=self.peer_infos[0].nonce + epoch,
            leads=self.rank == 0 and not self._process.settings.fixed_shares,
        )

    def set_delay(self, seconds: float) -> None:
        """Plan for islands that are so far apart. All ranks must do so, before the first call."""
        self.topology = self.topology.delayed(seconds)
        self.island = self.topology.island_of[self.rank]
        self.plans.set_topology(self.topology)

    def call(self, x: Any, out: Any, async_op: bool, request: tuple[Any, ...]) -> Work:
        """Start a collective, send or receive, and wait for it unless `async_op` is set.

        `request` is a function of `arguments`, and then what that takes after the two arrays. What
        it returns depends only on those and on the arrays' signature, so they are the cache's key.
        """
        if self._unusable_reason:
            raise UsageError(self._unusable_reason)
        src, dst, signature = array_signature(x, out)
        held = x, out
        prepared = self.plans.prepared.get((request, signature))
        # A bad argument of any kind leaves the group usable, so this is outside the `try`.
        checked = None if prepared else request[0](self._caller, x, out, *request[1:])
        try:
            if prepared is None:
                assert checked is not None
                prepared = self.plans.prepare(checked)
                if (
                    signature
                    and is_itself(checked.src, x, src)
                    and is_itself(checked.dst, out, dst)
                ):
                    self.plans.remember((request, signature), prepared)
                held = checked.src, checked.dst
                src, dst = (array.address if array else 0 for array in held)
            return self._start(prepared, src, dst, held, not async_op)
        except UsageError:
            raise
        except BaseException as error:
            # Such as Ctrl-C, anywhere: the engine must let go of the arrays before the caller does.
            self.status.fail_with(error)
            raise

    def _start(
        self, prepared: PreparedCall, src: int, dst: int, held: object, blocking: bool
    ) -> Work:
        """Run it on the arrays at these addresses, which `held` keeps alive."""
        if self.plans.may_change:
            try:
                prepared = self.plans.before_start(prepared)
            except UsageError as error:  # The call has been counted, so this rank is out of step.
                self.status.fail_with(error)
                raise
        program, envelope = prepared.compiled.program, prepared.envelope
        if self._launcher is not None:
            work = self._launcher.start(prepared, src, dst, held, blocking)
        elif blocking:
            unfinished = self.native.run(program, src, dst, envelope, WAIT_SLICE)
            if unfinished:
                Work(self.status, unfinished).wait()
            if prepared.access.write_backs:
                prepared.access.write_back()
            return FINISHED
        else:
            operation = self.native.submit(program, src, dst, envelope, None, False)
            work = Work(self.status, operation, prepared.access, held)
        self.pending.add(work)
        if blocking:
            work.wait()
        return work

    def check_consistency(self, signature: str) -> None:
        """Block until every rank has called this with the same text. No device takes part."""
        operation = self.native.submit(consistency_program(signature), 0, 0, None, None, True)
        self._wait_on_host(operation)

    def probe(self, tag: int) -> int:
        """Block until some rank has sent this one a message with the tag, and return that rank."""
        sender = ctypes.c_uint32()
        envelope = (self.rank, self.rank, tag)
        address = ctypes.addressof(sender)
        self._wait_on_host(self.native.submit(probe_program(), 0, address, envelope, None, True))
        return sender.value

    def _wait_on_host(self, operation: Operation) -> None:
        try:
            Work(self.status, operation).synchronize()
        finally:
            if self.vendor_comms and self.status.failed:
                self.vendor_comms.poll()

    def flush(self) -> None:
        """Block until all that the caller has waited for on a stream is over. Raise if it
        failed."""
        for work in self.pending:
            if work.is_waited_for:
                work.synchronize()

    def counters(self) -> dict[str, Any]:
        return self._process.recorder.counters(self.recorder)

    def abort(self, reason: str) -> None:
        """Fail the group on every rank, and end its work on the device. It waits for no peer."""
        if self._unusable_reason:
            return
        self.status.fail(Cause.aborted, reason)
        if self.vendor_comms:
            self.vendor_comms.poll()

    def close(self) -> None:
        """Leave the group, after what the caller has waited for, since peers count on that."""
        if self._unusable_reason:
            return
        self._unusable_reason = "the group is closed; create a new one"
        deadline = time.monotonic() + _CLOSE_GRACE_SECONDS
        with contextlib.suppress(HetcclError):
            self.flush()
        while not self.pending.all_done() and time.monotonic() < deadline:
            time.sleep(1e-3)
        if self.vendor_comms:
            self._close_with_device(self.vendor_comms)
        else:
            self.native.close()
        self.plans.close()
        self.pending.clear()
        self._process.remove_group(self)
        self._process.recorder.retire(self.recorder)

    def _close_with_device(self, comms: VendorComms) -> None:
        is_clean = False
        try:
            comms.stop_polling()
            is_clean = self.pending.all_done() and not self.status.failed
        finally:  # Nothing else will abort the vendor's library now, even after Ctrl-C.
            try:
                self.native.close()
            finally:
                comms.close(is_clean)
        if self.links.mailbox and self.links.mailbox.close(is_clean):
            self.links.mailbox = None
        for work in self.pending:
            if work.launch:
                comms.device.keep_alive(work.held, work.launch)
        comms.device.close_streams(comms.streams)

    def close_at_exit(self) -> None:
        if hasattr(sys, "last_value") and not self.pending.all_done():
            self.abort("it is exiting with an exception")
        self.close()

    def after_fork(self) -> None:
        """Make the group unusable in a forked child."""
        self._unusable_reason = "the group belongs to the process that this one was forked from"
