"""The file of latencies and rates that `hetccl bench --save-costs` writes."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hetccl.engine.errors import UsageError
from hetccl.topology.group_topology import Cost

VERSION = 1
FABRIC = "fabric"
BUS = "bus"
_MAX_BYTES = 16 << 20

Figures = Mapping[str, Cost]
"""One host's measured costs, keyed by `FABRIC`, `BUS`, `nic(name)` or `uplink(domain)`."""


def nic(name: str) -> str:
    return f"nic {name}"


def uplink(domain: str) -> str:
    return f"uplink {domain}"


class Measured:
    """The measured costs of hosts, which take the place of described or default ones."""

    def __init__(self, by_vendor_and_host: Mapping[str, Mapping[str, Figures]]) -> None:
        self.figures = by_vendor_and_host

    def of(self, vendor: str, host: str) -> Figures:
        """A host's figures. One that was not measured gets those of its vendor's first host."""
        hosts = self.figures.get(vendor, {})
        return hosts.get(host) or next(iter(hosts.values()), {})

    def save(self, path: str) -> None:
        def entry(cost: Cost) -> dict[str, float]:
            values = {"gbps": cost.rate * 8e-9, "latency_us": cost.latency * 1e6}
            return {key: float(f"{value:.4g}") for key, value in values.items()}

        vendors = {
            vendor: {host: {k: entry(c) for k, c in row.items()} for host, row in hosts.items()}
            for vendor, hosts in self.figures.items()
        }
        try:
            Path(path).write_text(json.dumps({"version": VERSION, "vendors": vendors}, indent=1))
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error

    @classmethod
    def load(cls, path: str) -> "Measured":
        """Reads a file of costs. An empty path gives no figures."""
        try:
            return cls(_parse(json.loads(_read(path))) if path else {})
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
            OverflowError,
        ) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UsageError(
                f"cannot read the costs in {path}: {cause}; write them with "
                "`hetccl bench --save-costs`"
            ) from error


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
    return data


def _parse(document: Any) -> dict[str, dict[str, Figures]]:
    def cost(level: str, entry: Mapping[str, float]) -> Cost:
        if not (0 <= entry["latency_us"] < math.inf and 0 < entry["gbps"] < math.inf):
            raise ValueError(f"{level} needs a gbps above 0 and a latency_us from 0")
        return Cost(entry["latency_us"] * 1e-6, entry["gbps"] * 1e9 / 8)

    if document["version"] != VERSION:
        raise ValueError(f"it has version {document['version']}, and this hetccl reads {VERSION}")
    return {
        vendor: {host: {k: cost(k, e) for k, e in row.items()} for host, row in hosts.items()}
        for vendor, hosts in document["vendors"].items()
    }
