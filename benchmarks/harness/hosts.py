"""Test hosts: network namespaces, joined by veth pairs. Needs root, and iproute2."""

import contextlib
import ctypes
import json
import os
import secrets
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_CLONE_NEWNET = 0x40000000
MTU = 9000


@dataclass(frozen=True)
class Host:
    """A network namespace that stands for a machine."""

    name: str

    def run(self, command: str) -> str:
        words = ["ip", "netns", "exec", self.name, *command.split()]
        return subprocess.run(
            words, check=True, stdout=subprocess.PIPE, text=True, timeout=30
        ).stdout

    def add_address(self, nic: str, address: str) -> None:
        flags = "nodad" if ":" in address else ""
        self.run(f"ip address add {address} dev {nic} {flags}")

    def shape(self, nic: str, mbit: int, burst_kib: int = 512) -> None:
        limit = f"rate {mbit}mbit burst {burst_kib}k latency 20ms"
        self.run(f"tc qdisc replace dev {nic} root tbf {limit}")

    def shape_tightly(self, nic: str, mbit: int) -> None:
        """With a burst of 4 ms or 80 KiB. A short call on a slow link would gain much from more."""
        self.shape(nic, mbit, max(80, mbit // 2))

    def sent_bytes(self, nic: str) -> int:
        """Returns the bytes sent, with every packet's headers. Only a shaped NIC counts them."""
        return int(json.loads(self.run(f"tc -s -j qdisc show dev {nic}"))[0]["bytes"])

    @contextlib.contextmanager
    def filtering(self, nic: str, rule: str) -> Iterator[None]:
        """Applies an nftables rule, such as `drop`, to what arrives on a NIC, or on `eth*`."""
        table = f"inet fault_{nic.rstrip('*')}"
        chain = f"add chain {table} in {{ type filter hook input priority 0 ; }}"
        self.run(f'nft add table {table} ; {chain} ; add rule {table} in iifname "{nic}" {rule}')
        try:
            yield
        finally:
            self.run(f"nft delete table {table}")

    @contextlib.contextmanager
    def unplugging(self, nic: str) -> Iterator[None]:
        self.run(f"ip link set {nic} down")
        try:
            yield
        finally:
            self.run(f"ip link set {nic} up")

    def enter(self) -> None:
        """Moves the calling thread, and those that it starts later, onto this host."""
        with open(f"/run/netns/{self.name}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def cable(a: Host, a_nic: str, b: Host, b_nic: str, *addresses: tuple[str, str]) -> None:
    a.run(f"ip link add {a_nic} mtu {MTU} type veth peer name {b_nic} mtu {MTU} netns {b.name}")
    for side, (host, nic) in enumerate(((a, a_nic), (b, b_nic))):
        for pair in addresses:
            host.add_address(nic, pair[side])
        host.run(f"ip link set {nic} up")


def lay_rails(pair: Sequence[Host], mbits: Sequence[int]) -> None:
    """Joins `rail0` to `rail0` and so on by shaped cables, each in a subnet of its own."""
    for index, mbit in enumerate(mbits):
        nic, subnet = f"rail{index}", f"10.77.{index}"
        cable(pair[0], nic, pair[1], nic, (f"{subnet}.1/24", f"{subnet}.2/24"))
        for host in pair:
            host.shape(nic, mbit)


@contextlib.contextmanager
def hosts(count: int) -> Iterator[list[Host]]:
    """Makes hosts that have only loopback, and no route to anywhere."""
    with contextlib.ExitStack() as cleanup:
        made = [Host(f"hetccl-{secrets.token_hex(4)}") for _ in range(count)]
        for host in made:
            subprocess.run(["ip", "netns", "add", host.name], check=True, timeout=30)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", host.name], timeout=30)
            host.run("ip link set lo up")
        yield made
