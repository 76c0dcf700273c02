"""Serves the process's counters to Prometheus. They are read when it asks, so they cost nothing."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from hetccl.border.health import RailStatus
from hetccl.engine import exits
from hetccl.engine.errors import UsageError

try:
    from prometheus_client import CollectorRegistry, Metric, start_http_server
    from prometheus_client.registry import Collector
except ImportError as error:
    raise UsageError("HETCCL_METRICS needs `pip install 'hetccl[metrics]'`") from error

# For each counter of a collective: its field, and its help text.
_COLLECTIVES = (
    ("calls", "Calls that finished."),
    ("failures", "Calls that failed."),
    ("bytes", "Bytes of the calls that finished, in the larger of their arrays."),
    ("seconds", "Time from call to end, of the calls that finished."),
)
# For each figure of a rail: its field, and the metric's name, type and help text.
_RAILS = (
    ("sent", "sent_bytes", "counter", "Bytes of large messages that it carried."),
    ("resent", "resent_bytes", "counter", "Bytes that it carried in place of a rail that failed."),
    ("failures", "failures", "counter", "Times that it went down."),
    ("corrupted", "corrupted_frames", "counter", "Frames that failed their checksums."),
    ("rate", "bytes_per_second", "gauge", "Its rate while it has something to carry."),
)
_RAIL_LABELS = ("peer", "host", "local_nic", "remote_nic", "transport")

Reader = Callable[[], tuple[int, dict[str, Any]]]
"""A reader returns the process's rank and its counters."""


class _Counters(Collector):
    """Reads the counters for each scrape, and turns them into Prometheus metrics."""

    def __init__(self, read: Reader) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        rank, counters = self._read()
        rank_label = {"rank": str(rank)}
        collectives = [
            (rank_label | {"collective": name}, totals)
            for name, totals in counters["collectives"].items()
        ]
        rails = [
            (rank_label | {label: str(rail[label]) for label in _RAIL_LABELS}, rail)
            for rail in counters["rails"]
        ]
        for field, text in _COLLECTIVES:
            samples = [(labels, totals[field]) for labels, totals in collectives]
            yield _metric(f"collective_{field}", "counter", text, samples)
        for field, name, kind, text in _RAILS:
            samples = [(labels, rail[field]) for labels, rail in rails]
            yield _metric(f"rail_{name}", kind, text, samples)
        states = [
            (labels | {"state": status.value}, rail["state"] is status)
            for labels, rail in rails
            for status in RailStatus
        ]
        yield _metric("rail_state", "gauge", "1 for the state that it is in.", states)


def _metric(name: str, kind: str, text: str, samples: list[tuple[dict[str, str], Any]]) -> Metric:
    metric = Metric(f"hetccl_{name}", text, kind)
    sample_name = f"{metric.name}_total" if kind == "counter" else metric.name
    for labels, value in samples:
        metric.add_sample(sample_name, labels, float(value))
    return metric


_served: set[tuple[str, int]] = set()
os.register_at_fork(after_in_child=_served.clear)


def serve(read: Reader, host: str, port: int) -> None:
    """Start a server for these counters, unless this process has one at that address."""
    if (host, port) in _served:
        return
    registry = CollectorRegistry()
    registry.register(_Counters(read))
    try:
        server, thread = start_http_server(port, host, registry)
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"cannot serve metrics on port {port} of {host} ({error}); give HETCCL_METRICS the "
            "first of as many free ports as the host has ranks"
        ) from error
    _served.add((host, port))
    thread.name = "hetccl-metrics"

    def shut_down() -> None:
        if thread.is_alive():  # A forked child does not have the thread.
            server.shutdown()

    exits.register(shut_down)
    os.register_at_fork(after_in_child=server.socket.close)
