"""How large a chunk is: large enough for the link, small enough for the pool."""

import math
from dataclasses import dataclass

from hetccl.engine import pool
from hetccl.topology.arithmetic import Arithmetic
from hetccl.topology.cluster import Cluster, Island
from hetccl.topology.collective import Collective

LAG = 2
"""Rounds from sending a chunk to using it at the other end. The wire stays busy meanwhile."""
DEPTH = LAG + 1
"""Buffers of each kind. With fewer, a sender could wait for a receiver that waits for it."""

_SECONDS_A_CHUNK = (
    25e-6  # Fixed cost of a chunk, over the chunk-times that a pipeline takes to fill.
)
_HEADROOM = 0.95  # For the alignment of buffers, and for remainders.


@dataclass(frozen=True)
class Tuning:
    """Tests shrink these, to get many chunks out of little data."""

    small_bytes: int = 64 << 10
    """Up to this size a collective takes the fewest hops, and not every rail."""
    max_chunk_bytes: int = 32 << 20
    min_segment_bytes: int = 64 << 10
    """The least that one rank's block adds to a chunk, which bounds the copies that pack it."""


def chunk_bytes(cluster: Cluster, call: Collective, total: int, tuning: Tuning) -> int:
    """A pipeline loses a few chunk-times filling and a fixed time a chunk; balance the two."""
    limit = min(tuning.max_chunk_bytes, *(_fits(cluster, i, call) for i in cluster.islands))
    if len(cluster.islands) == 1:
        return limit
    rate = min(island.rate for island in cluster.islands)
    return min(limit, max(tuning.small_bytes, int(math.sqrt(total * rate * _SECONDS_A_CHUNK))))


def _fits(cluster: Cluster, island: Island, call: Collective) -> int:
    """The largest chunk whose buffers, as `pipeline` and `stages` lay them out, fit the pool."""
    islands, holders = len(cluster.islands), len(island.border)
    in_flight = DEPTH * (3 * islands - 2)
    if island.capabilities.on_host:
        return int(_HEADROOM * pool.HOST_SCRATCH / (1 + (in_flight + 2) / holders))
    if call.kind.has_blocks:  # A block crosses the border once, and nothing comes back.
        in_flight = DEPTH * max(1, 2 * islands - 2)
    improvised = 0
    if call.op is not None:
        arithmetic = Arithmetic(call, cluster.size)
        improvised = 0 if arithmetic.how in island.capabilities.library else len(island.ranks)
        in_flight += 0 if arithmetic.stays_on_device(island) else 2 + improvised
    scratch = 1 + (holders + islands + 2 + improvised) / holders
    return int(_HEADROOM * min(pool.DEVICE_SCRATCH / scratch, pool.STAGING * holders / in_flight))
