"""Shaped clusters: a host for each island, a switch for each rail, and a link between two sites."""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from harness.hosts import Host, cable, hosts
from hetccl.cli.processes import run_ranks


class Island(NamedTuple):
    vendor: str
    ranks: int
    rails: tuple[int, ...]
    """The rate of each rail in Mb/s, each way."""
    site: int = 0


class Testbed(NamedTuple):
    """A cluster that `run` builds from network namespaces."""

    islands: tuple[Island, ...]
    between_sites: int = 0
    """The rate of the link between the sites in Mb/s, or 0 if there is one site."""
    pinned: bool = False
    """Whether each rank has one rail, as with RDMA, or stripes over all."""

    def __str__(self) -> str:
        def site(number: int) -> str:
            here = (i for i in self.islands if i.site == number)
            return ", ".join(f"{i.ranks} {i.vendor} at {'+'.join(map(str, i.rails))}" for i in here)

        text = site(0)
        if self.between_sites:
            text += f"; {self.between_sites} to a site of {site(1)}"
        if self.pinned:
            text += "; a rail a rank"
        return text

    def run(self, body: Callable[[Any, int, int], Any]) -> list[Any]:
        """Returns what `body(store, rank, size)` returns on each rank."""
        places = [(n, rank) for n, i in enumerate(self.islands) for rank in range(i.ranks)]
        with self._built() as made, tempfile.TemporaryDirectory() as folder:

            def rank_main(store: Any, rank: int, size: int) -> Any:
                island, _ = places[rank]
                made[island].enter()
                return body(store, rank, size)

            entries = [{"name": f"h{n}", "site": f"s{i.site}"} for n, i in enumerate(self.islands)]
            description = Path(folder, "cluster.json")
            description.write_text(json.dumps({"hetccl": 1, "levels": ["site"], "hosts": entries}))
            settings = [
                {
                    "HETCCL_VENDOR": self.islands[n].vendor,
                    "HETCCL_EMULATE": "1",
                    "HETCCL_HOSTID": f"h{n}",
                    "HETCCL_ISLAND": f"h{n}",
                    "HETCCL_CLUSTER": str(description),
                    "HETCCL_SOCKET_IFNAME": f"rail{rank}" if self.pinned else "rail",
                }
                for n, rank in places
            ]
            return run_ranks(settings, rank_main)

    @contextlib.contextmanager
    def _built(self) -> Iterator[list[Host]]:
        with hosts(len(self.islands) + 2) as (east, west, *made):
            for hub in (east, west):
                for rail in range(max(len(island.rails) for island in self.islands)):
                    hub.run(f"ip link add br{rail} up type bridge")
            for n, (host, island) in enumerate(zip(made, self.islands, strict=True)):
                for rail, mbit in enumerate(island.rails):
                    hub = west if island.site else east
                    port = f"port{n}-{rail}"
                    nic = f"rail{rail}"
                    _join(hub, port, host, nic, mbit)
                    hub.run(f"ip link set {port} master br{rail}")
                    host.add_address(nic, f"10.79.{rail}.{n + 1}/24")
            if self.between_sites:
                _join(east, "far", west, "far", self.between_sites)
                for hub in (east, west):
                    hub.run("ip link set far master br0")
            yield made


def _join(a: Host, a_nic: str, b: Host, b_nic: str, mbit: int) -> None:
    cable(a, a_nic, b, b_nic)
    for host, nic in ((a, a_nic), (b, b_nic)):
        host.shape_tightly(nic, mbit)
