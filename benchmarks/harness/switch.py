"""Hosts on one switch, which can cut them off. The store runs on the switch's own host."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness import programs
from harness.hosts import Host, cable, hosts

HUB = "10.78.0.1"
STORE = f"tcp://{HUB}:29400"


@dataclass(frozen=True)
class Switch:
    """A bridge on the host `hub`, with a port for each of `hosts`."""

    hub: Host
    hosts: list[Host]

    def plug(self, index: int, plugged: bool) -> None:
        """Plugs a host in or out. While it is out, its packets are dropped silently."""
        self.hub.run(f"ip link set port{index} {'master br0' if plugged else 'nomaster'}")

    def separate(self, *indices: int) -> None:
        """Cuts these hosts off from each other only. With no indices, reconnects all."""
        for index in range(len(self.hosts)):
            isolated = "on" if index in indices else "off"
            self.hub.run(f"bridge link set dev port{index} isolated {isolated}")

    @contextlib.contextmanager
    def store(self) -> Iterator[None]:
        """Serves `STORE`."""
        with programs.terminating(self.start_store()):
            yield

    def start_store(self) -> "subprocess.Popen[Any]":
        arguments = ["-m", "hetccl.cli", "store", "--bind", STORE.removeprefix("tcp://")]
        command = ["ip", "netns", "exec", self.hub.name, sys.executable, *arguments]
        return programs.start(command, stdout=subprocess.DEVNULL)


def address(index: int) -> str:
    return f"10.78.0.{10 + index}"


@contextlib.contextmanager
def switch(count: int) -> Iterator[Switch]:
    """Makes hosts on a switch. Each host's NIC is `rail0`."""
    with hosts(count + 1) as (hub, *others):
        made = Switch(hub, others)
        hub.run("ip link add br0 address 02:00:00:00:00:01 type bridge")
        hub.add_address("br0", f"{HUB}/24")
        hub.run("ip link set br0 up")
        for index, host in enumerate(others):
            cable(hub, f"port{index}", host, "rail0")
            host.add_address("rail0", f"{address(index)}/24")
            made.plug(index, True)
        yield made
