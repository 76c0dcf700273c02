"""Two servers of eight emulated devices, in which every rate and latency is slowed by one factor.

Before slowing, the figures are those of the H100 servers in the sample `h100-mi300x`. Each rank has
a rail of its own, which drops what comes from another.

Needs root, iproute2 and nftables.
"""

import contextlib
import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import numpy as np

import hetccl
from harness.hosts import Host, hosts
from harness.long_link import LongLink, long_rails
from hetccl.border.tcp import delay
from hetccl.cli.processes import run_ranks
from hetccl.communicator import group_of
from hetccl.core.peer_links import PeerLinks
from hetccl.device.buffers import Buffers
from hetccl.islands import formation
from hetccl.topology import measured
from hetccl.topology.group_topology import DEVICE_MEMORY, Cost, Costs

FACTOR = 8000
RANKS_A_HOST = 8
VENDORS = ("nvidia", "amd")
_MTU = 32000  # Fewer packets leave more of the cores to the emulated devices.
_TIMEOUT_SECONDS = 300

_Result = TypeVar("_Result")


def _slowed(cost: Cost) -> Cost:
    return Cost(cost.latency * FACTOR, cost.rate / FACTOR)


RAIL = _slowed(Cost(Costs().network, 400e9 / 8))
_FABRIC = _slowed(Cost(Costs().fabric.latency, 3600e9 / 8))
_BUS, _MEMORY = _slowed(Costs().bus), _slowed(DEVICE_MEMORY)


def run_slowed(body: Callable[[hetccl.Communicator, Any], _Result], direct: bool) -> list[_Result]:
    """Calls `body(comm, store)` on each of the 16 ranks."""
    link = LongLink(2 * RAIL.latency, RAIL.rate * 8e-6, _MTU, is_lossless=True)
    with contextlib.ExitStack() as stack:
        pair = stack.enter_context(hosts(2))
        stack.enter_context(long_rails(pair, link, RANKS_A_HOST))
        for host in pair:
            for rail in range(RANKS_A_HOST):
                stack.enter_context(
                    host.filtering(f"rail{rail}", f"ip saddr != 10.77.{rail}.0/24 drop")
                )
        costs = f"{stack.enter_context(tempfile.TemporaryDirectory())}/costs.json"
        _costs(direct).save(costs)
        ranks = [
            _settings(vendor, rail) | {"HETCCL_COSTS": costs}
            for vendor in VENDORS
            for rail in range(RANKS_A_HOST)
        ]
        return run_ranks(ranks, partial(_rank_main, body, direct, pair))


def _costs(direct: bool) -> measured.Measured:
    figures = {measured.FABRIC: _FABRIC, measured.BUS: _MEMORY if direct else _BUS}
    figures |= {measured.nic(f"rail{rail}"): RAIL for rail in range(RANKS_A_HOST)}
    return measured.Measured({vendor: {vendor: figures} for vendor in VENDORS})


def _settings(vendor: str, rail: int) -> dict[str, str]:
    paces = {
        "FABRIC_GBPS": _FABRIC.rate * 8e-9,
        "BUS_GBPS": _BUS.rate * 8e-9,
        "MEMORY_GBPS": _MEMORY.rate * 8e-9,
        "CALL_US": _FABRIC.latency * 1e6,
        "LAUNCH_US": _MEMORY.latency * 1e6,
    }
    return {f"HETCCL_EMULATE_{name}": str(value) for name, value in paces.items()} | {
        "HETCCL_EMULATE": "1",
        "HETCCL_VENDOR": vendor,
        "HETCCL_HOSTID": vendor,
        "HETCCL_SOCKET_IFNAME": f"rail{rail}",
        "HETCCL_NIC_GBPS": str(RAIL.rate * 8e-9),
        "HETCCL_FIXED_SHARES": "1",
    }


def _rank_main(
    body: Callable[[hetccl.Communicator, Any], _Result],
    direct: bool,
    pair: list[Host],
    store: Any,
    rank: int,
    size: int,
) -> _Result:
    logging.getLogger("hetccl").setLevel(logging.ERROR)
    pair[rank // RANKS_A_HOST].enter()
    _make_tcp_like_rdma()
    if direct:
        _stand_in_for_the_direct_path()
    with hetccl.Communicator(store, rank, size, timeout=_TIMEOUT_SECONDS) as comm:
        group_of(comm).links.has_direct_port = direct
        return body(comm, store)


def _make_tcp_like_rdma() -> None:
    """A connection keeps its window while it is idle, and no message leaves without a grant."""
    Path("/proc/sys/net/ipv4/tcp_slow_start_after_idle").write_text("0")
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
    mock.patch.object(delay, "PUSH_BUDGET", 0).start()


def _stand_in_for_the_direct_path() -> None:
    """Passes ordinary memory off as device memory that the NICs reach.

    A socket can read it, and the emulated device works on it at the rate of its own memory. So the
    schedules of the direct path run unchanged, with TCP in the place of RDMA.
    """
    form = formation.form

    def form_direct(members: list[formation.RankHardware]) -> Any:
        return form([member._replace(rdma=True, direct=True) for member in members])

    arrays = []

    def allocate(_: Buffers, nbytes: int) -> range:
        arrays.append(np.zeros(nbytes, np.uint8))
        return range(arrays[-1].ctypes.data, arrays[-1].ctypes.data + nbytes)

    mock.patch.object(formation, "form", form_direct).start()
    mock.patch.object(PeerLinks, "are_direct", return_value=True).start()
    for name in ("_expose", "allocate_exposed"):
        mock.patch.object(Buffers, name, allocate).start()
