"""A group's compiled plans, which are made anew when its rails have changed."""

import functools
import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from hetccl.core.all_to_all import CompiledTemplate
from hetccl.core.arguments import CheckedCall
from hetccl.core.arrays import Access
from hetccl.core.peer_links import PeerLinks
from hetccl.diagnosis.counters import count_as
from hetccl.engine.program import Compiled, ShmPlan, compile_for_device, compile_for_host
from hetccl.engine.schedule import Schedule
from hetccl.rebalance.rebalancer import Rebalancer
from hetccl.topology.collective import Collective, Kind
from hetccl.topology.group_topology import GroupTopology
from hetccl.topology.planner import ipc
from hetccl.topology.planner.all_to_all_template import Capacity, Cutting, Template
from hetccl.topology.planner.planner import plan
from hetccl.topology.planner.tuning import Tuning
from hetccl.vendors import cpu

_log = logging.getLogger("hetccl")
MAX_CACHED = 512
_MAX_TEMPLATES = 64

Rewrite = Callable[[Collective, Schedule], Schedule]
"""Changes a schedule before it is compiled."""


@dataclass(frozen=True, slots=True)
class PreparedCall:
    """A call that is ready to run, on any arrays that have the same array signature."""

    call: Collective
    compiled: Compiled
    envelope: tuple[int, int, int] | None
    """The sender, receiver and tag of a send or receive. A collective has none."""
    access: Access
    version: int
    """The cache's version when it was compiled."""
    rebalancer: Rebalancer | None
    """Set if its plan depends on the rails' weights."""


class PlanCache:
    """Plans and compiles each distinct collective once, and opens the links that it needs.

    There are two levels. `prepared` lets a repeated call skip the checks of its arguments. Behind
    it, calls that differ only in their arrays' kinds or their tag share one compiled plan.
    """

    def __init__(
        self,
        topology: GroupTopology,
        rank: int,
        links: PeerLinks,
        rebalancer: Rebalancer | None,
        on_device: bool,
        rewrite: Rewrite | None,
    ) -> None:
        self.topology, self.rank, self.links = topology, rank, links
        self._rebalancer, self._on_device, self._rewrite = rebalancer, on_device, rewrite
        self.prepared: dict[Hashable, PreparedCall] = {}
        """By the arguments of the calls that led to them."""
        self.may_change = rebalancer is not None or links.has_direct_port
        """Whether a prepared call must go through `before_start`."""
        self._cached = functools.lru_cache(MAX_CACHED)(self._compile_and_connect)
        self._cached_all_to_all = functools.lru_cache(MAX_CACHED)(self._compile_all_to_all)
        """Kept apart, since a mixture of experts has other counts on every call."""
        self._templates = functools.lru_cache(_MAX_TEMPLATES)(self._compile_template)
        self.shared_transfer = functools.lru_cache(MAX_CACHED)(self._compile_shared_transfer)

    @property
    def is_rewritten(self) -> bool:
        """Whether every call must run the one plan that `compiled` gives for it."""
        return self._rewrite is not None

    @property
    def version(self) -> int:
        """A number that rises whenever the plan of any call may have changed."""
        weights_version = self._rebalancer.weighted.version if self._rebalancer else 0
        return self.links.rdma_changes + weights_version

    def set_topology(self, topology: GroupTopology) -> None:
        """All ranks must do this alike, before the group's first call."""
        self.topology = topology
        if self._rebalancer:
            self._rebalancer.set_topology(topology)

    def prepare(self, checked: CheckedCall) -> PreparedCall:
        call = checked.call
        version = self.version  # Read first, so that a change during the planning is not missed.
        compiled = self.compiled(call)
        envelope = None if call.receiver is None else (call.root or 0, call.receiver, checked.tag)
        access = Access.to([array for array in (checked.src, checked.dst) if array])
        return PreparedCall(call, compiled, envelope, access, version, self._rebalancer_of(call))

    def remember(self, key: Hashable, prepared: PreparedCall) -> None:
        if len(self.prepared) >= MAX_CACHED:
            # Counts and tags may differ on every call, and must not push the other calls out.
            lasting = {
                other_key: other
                for other_key, other in self.prepared.copy().items()
                if not other.envelope and other.call.kind is not Kind.ALL_TO_ALL
            }
            self.prepared = lasting if len(lasting) < MAX_CACHED // 2 else {}
        self.prepared[key] = prepared

    def before_start(self, prepared: PreparedCall) -> PreparedCall:
        """Count a call that is about to start, and return it with an up-to-date plan."""
        if prepared.rebalancer:
            prepared.rebalancer.count_call()
        if prepared.version == self.version:
            return prepared
        self.prepared.clear()
        return replace(prepared, compiled=self.compiled(prepared.call))

    def cancel_start(self, prepared: PreparedCall) -> None:
        """Undo the count of `before_start`, for a call that was refused after all."""
        if prepared.rebalancer:
            prepared.rebalancer.uncount_call()

    def compiled(self, call: Collective) -> Compiled:
        """This rank's plan for the call. Making a new one may block until a link is open."""
        rebalancer = self._rebalancer_of(call)
        weights_version, topology = rebalancer.weighted if rebalancer else (0, self.topology)
        cached = self._cached_all_to_all if call.kind is Kind.ALL_TO_ALL else self._cached
        return cached(call, topology, weights_version, self.links.rdma_changes)

    def close(self) -> None:
        self._cached.cache_clear()
        self._cached_all_to_all.cache_clear()
        self._templates.cache_clear()
        self.shared_transfer.cache_clear()
        self.prepared.clear()
        if self._rebalancer:
            self._rebalancer.close()

    def _rebalancer_of(self, call: Collective) -> Rebalancer | None:
        if self._rebalancer and self._rebalancer.applies_to(call):
            return self._rebalancer
        return None

    @functools.cached_property
    def _cutting(self) -> Cutting:
        return Cutting(self.topology, self.rank, Tuning())

    def _compile_all_to_all(
        self, call: Collective, topology: GroupTopology, weights_version: int, rdma_changes: int
    ) -> Compiled:
        capacity = None if self._rewrite else self._cutting.capacity_for(call)
        if capacity is None:
            return self._compile_and_connect(call, topology, weights_version, rdma_changes)
        compiled = self._templates(call.signature, capacity, rdma_changes)(call)
        count_as(compiled.program, call, self.rank, topology.size)
        return compiled

    def _compile_template(
        self, signature: str, capacity: Capacity, rdma_changes: int
    ) -> Callable[[Collective], Compiled]:
        """Returns what makes the plan of any all-to-all that fits."""
        template, rank = Template(self._cutting, capacity), self.rank
        _log.debug(
            "rank %d plans %s of up to %s:\n%s", rank, signature, capacity, template.schedule
        )
        for peer in template.schedule.peers():
            self.links.open(peer, rank < peer)
        if self._on_device:
            direct = self._is_direct(template.schedule)
            compiled = self._compile(template.schedule, signature, direct)
            return CompiledTemplate(template, compiled).filled
        return lambda call: self._compile(template.filled(template.table(call)), signature)

    def _compile_shared_transfer(self, call: Collective, is_acknowledged: bool) -> Compiled:
        """The plan of a prepared send or receive, for a buffer that both devices reach."""
        schedule = ipc.plan_shared_transfer(call, self.rank, is_acknowledged)
        compiled = compile_for_device(schedule, call.signature, detached=True)
        count_as(compiled.program, call, self.rank, self.topology.size)
        return compiled

    def _compile_and_connect(
        self, call: Collective, topology: GroupTopology, weights_version: int, rdma_changes: int
    ) -> Compiled:
        """`rdma_changes` is only part of the cache's key."""
        rank, links = self.rank, self.links
        signature = call.signature
        if weights_version:  # Ranks with different weights would then raise, and not pair wrongly.
            signature += f" #{weights_version}"
        uses_ipc = bool(links.ipc_stagings) and ipc.can_pull(topology, call)
        may_be_direct = uses_ipc or (self._on_device and links.has_direct_port)
        schedule_of = functools.partial(plan, topology, call, direct=may_be_direct)
        schedule = ipc.with_pulls(rank, schedule_of) if uses_ipc else schedule_of(rank)
        for peer in schedule.peers():
            dials_first = rank == call.root if call.kind is Kind.SEND_RECV else rank < peer
            links.open(peer, dials_first)
        direct = uses_ipc or self._is_direct(schedule)
        if schedule.needs_direct and not direct:
            schedule = plan(topology, call, rank)
        if self._rewrite:
            schedule = self._rewrite(call, schedule)
        _log.debug("rank %d plans %s:\n%s", rank, signature, schedule)
        compiled = self._compile(schedule, signature, direct, call.staged_whole)
        count_as(compiled.program, call, rank, topology.size)
        return compiled

    def _is_direct(self, schedule: Schedule) -> bool:
        """Whether the schedule's staging can be in device memory. Its links must be opening."""
        if not self._on_device or schedule.computes_on_host():
            return False
        return self.links.are_direct(schedule.peers())

    def _compile(
        self, schedule: Schedule, signature: str, direct: bool = False, detached: bool = False
    ) -> Compiled:
        if self._on_device:
            compiled = compile_for_device(schedule, signature, detached)
            compiled.direct = direct
            return compiled
        ranks = self.topology.island_of[self.rank].ranks
        lower = functools.partial(cpu.lower, ranks=ranks, rank=self.rank)
        is_whole_group = len(ranks) > 1 and len(ranks) == self.topology.size
        return compile_for_host(schedule, signature, ShmPlan(lower, len(ranks), is_whole_group))
