"""Changes the rails' weights on all ranks, by agreement and between collectives.

A weight scales the nominal rate of a border rank's NICs, and with it that rank's share of the data.

Ranks call collectives at their own pace, so none can be told to change "now". Rank 0 has each hold
its next large collective and say how many it has started, and then names the first that none has.
Background threads do the talking, so a hold lasts a round trip and waits for no rank's caller.
"""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from hetccl.border.connection_manager import SHARED_MEMORY, ConnectionManager
from hetccl.engine._native import Cause
from hetccl.engine.status import GroupStatus
from hetccl.islands.peer_info import PeerInfo
from hetccl.rebalance.control_tree import ControlTree
from hetccl.rebalance.weights import MIN_BYTES, Flow, NicSet, WeightEstimator
from hetccl.topology.collective import Collective, Kind
from hetccl.topology.group_topology import GroupTopology
from hetccl.topology.planner.strategy import total_bytes
from hetccl.topology.tree import position_of

_log = logging.getLogger("hetccl")
_LARGE_BYTES = 1 << 20
_RANK_TO_RANK = (Kind.BARRIER, Kind.SEND_RECV, Kind.ALL_TO_ALL)
_REVIEW_SECONDS = 0.4
_REVIEW_SECONDS_A_RANK = 2e-3
_ANSWER_SECONDS = 1.0
_POLL_SECONDS = 0.05


class WeightedTopology(NamedTuple):
    version: int
    """Counts the changes of weights. At 0, the topology is the nominal one."""
    topology: GroupTopology


class _ScheduledWeights(NamedTuple):
    after_calls: int
    """They apply to every call after this many."""
    by_rank: dict[int, float]


def _nic_sets_of(topology: GroupTopology, peer_infos: Sequence[PeerInfo]) -> dict[int, NicSet]:
    """Each border rank's NICs. Ranks of one island and host that have the same ones are equal."""
    nic_sets: dict[int, NicSet] = {}
    for index, island in enumerate(topology.islands):
        for rank in island.border:
            names = sorted({end.nic for end in peer_infos[rank].address.nics})
            nic_sets[rank] = (index, peer_infos[rank].host, *names)
    return nic_sets


def has_choice_of_rails(topology: GroupTopology, peer_infos: Sequence[PeerInfo]) -> bool:
    """Whether some island faces another through more than one set of NICs."""
    islands = len(topology.islands)
    return islands > 1 and len(set(_nic_sets_of(topology, peer_infos).values())) > islands


class Rebalancer:
    """One rank's part in rebalancing a group. The rank that `leads` also measures and decides."""

    def __init__(
        self,
        connections: ConnectionManager,
        status: GroupStatus,
        peer_infos: Sequence[PeerInfo],
        topology: GroupTopology,
        rank: int,
        *,
        topic: int,
        leads: bool,
    ) -> None:
        self._connections, self._status, self._rank = connections, status, rank
        self._nominal = topology
        self._nic_sets = _nic_sets_of(topology, peer_infos)
        self.weighted = WeightedTopology(0, topology)
        """The topology with the weights that are now in force."""
        self._calls_started = 0
        self._scheduled: deque[_ScheduledWeights] = deque()
        self._is_held = False
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        process_ids = [info.address.process_id for info in peer_infos]
        position = position_of(topology, rank)
        self._tree = ControlTree(
            connections.links, topic, process_ids, rank, position, self._answer
        )
        own_island = set(topology.island_of[rank].ranks)
        self._foreign_ranks = {
            process_ids[peer]: peer for peer in self._nic_sets if peer not in own_island
        }
        """The other islands' border ranks, by process id."""
        self._last_reported: dict[tuple[int, int], tuple[int, float]] = {}
        """Bytes sent and seconds busy, by process id and rail."""
        self._estimator = WeightEstimator([self._rates_of(i.rates) for i in topology.islands])
        self._period = _REVIEW_SECONDS + _REVIEW_SECONDS_A_RANK * len(process_ids)
        self._next_review = time.monotonic() + self._period if leads else math.inf

    def applies_to(self, call: Collective) -> bool:
        """Whether the call is planned by the current weights, and not by the nominal rates."""
        return call.kind not in _RANK_TO_RANK and total_bytes(self._nominal, call) >= _LARGE_BYTES

    def set_topology(self, topology: GroupTopology) -> None:
        """Replace the nominal topology by one with the same rates, before the first call."""
        self._nominal = topology
        self.weighted = WeightedTopology(0, topology)

    def count_call(self) -> None:
        """Call this before starting a call that the weights apply to. New ones may take effect."""
        start = time.monotonic()
        with self._lock:
            self._wait_while_held(start)
            self._calls_started += 1
            while self._scheduled and self._scheduled[0].after_calls < self._calls_started:
                topology = self._nominal.scaled(self._scheduled.popleft().by_rank)
                self.weighted = WeightedTopology(self.weighted.version + 1, topology)
        if start > self._next_review:
            self._next_review = math.inf
            self._connections.listener.run(self._review())

    def uncount_call(self) -> None:
        """Undo `count_call`, for a call that was refused after all."""
        with self._lock:
            self._calls_started -= 1

    def close(self) -> None:
        async def leave() -> None:
            if self._is_held:
                self._tree.announce("release")
            self._tree.close()

        self._connections.listener.run(leave())

    def _wait_while_held(self, start: float) -> None:
        while self._is_held and not self._tree.is_cut_off():
            if self._changed.wait(_POLL_SECONDS):
                continue
            if time.monotonic() - start > self._status.timeout:
                parent = self._tree.parent or 0
                self._status.fail(
                    Cause.deadline, f"agreeing on shares with {self._status.name(parent)}"
                )
            self._status.check()

    def _rates_of(self, by_rank: dict[int, float]) -> dict[NicSet, float]:
        rates: dict[NicSet, float] = defaultdict(float)
        for rank, rate in by_rank.items():
            rates[self._nic_sets[rank]] += rate
        return rates

    async def _review(self) -> None:
        try:
            rows = await self._tree.ask(_ANSWER_SECONDS + self._period, "measure")
            flows = (
                Flow(self._nic_sets[source], self._nic_sets[target], nbytes, busy)
                for source, target, nbytes, busy in rows
            )
            weights = self._estimator.review(flows)
            if weights is not None:
                await self._agree_on(weights)
        except TimeoutError:
            _log.debug("a rank did not answer the review of shares")
        finally:
            self._next_review = time.monotonic() + self._period

    async def _agree_on(self, weights: dict[NicSet, float]) -> None:
        try:
            started = max(await self._tree.ask(_ANSWER_SECONDS, "hold"))
        except TimeoutError:
            self._tree.announce("release")
            return
        by_rank = [
            (rank, weights[nics]) for rank, nics in self._nic_sets.items() if nics in weights
        ]
        self._tree.announce("adopt", started, by_rank)
        self._estimator.weights = weights
        shares = ", ".join(f"rank {rank} {weight:.0%}" for rank, weight in by_rank)
        _log.info("border ranks with less than their full share: %s", shares or "none")

    def _answer(self, question: str, *fields: Any) -> list[Any]:
        """This rank's rows for a question of the leader's. It runs on the listener's thread."""
        if question == "measure":
            return self._measure() if self._rank in self._nic_sets else []
        with self._lock:
            self._is_held = question == "hold"
            if question == "adopt":
                after_calls, by_rank = fields
                self._scheduled.append(_ScheduledWeights(after_calls, dict(by_rank)))
            self._changed.notify_all()
            return [self._calls_started] if self._is_held else []

    def _measure(self) -> list[tuple[int, int, int, float]]:
        """What this rank has sent to each foreign border rank since it last told of that."""
        rows = []
        for process_id, monitor in self._connections.links.monitors.items():
            if process_id not in self._foreign_ranks or monitor.rails[0].transport == SHARED_MEMORY:
                continue
            now = {
                (process_id, index): (rail.sent, rail.busy)
                for index, rail in enumerate(monitor.link.rails())
            }
            pairs = [(new, self._last_reported.get(key, (0, 0.0))) for key, new in now.items()]
            nbytes = sum(new[0] - old[0] for new, old in pairs)
            # Thin traffic adds up until it tells a rate. A new link counts from 0 again.
            if nbytes >= MIN_BYTES or nbytes < 0:
                self._last_reported |= now
                busy = max(new[1] - old[1] for new, old in pairs)
                rows.append((self._rank, self._foreign_ranks[process_id], nbytes, busy))
        return rows
