"""Finds an address and a free port of one host that all the others reach, for a job's store."""

import concurrent.futures
import contextlib
import secrets
import socket
import threading
from typing import NamedTuple

from hetccl import settings
from hetccl.border.tcp import nics, ports

_CONNECT_SECONDS = 5.0


class Offer(NamedTuple):
    """Where a beacon listens, with the fastest NIC first, and what it answers there."""

    addresses: list[str]
    port: int
    answer: str


class Beacon:
    """Holds a port, and answers on it with a random text. Hosts may share a private address."""

    def __init__(self) -> None:
        found = nics.discover()
        chosen = sorted(nics.select(found, settings.interface_names()), key=lambda nic: -nic.gbps)
        addresses = [str(address.ip) for nic in chosen for address in nic.addresses]
        # A socket on every IPv6 address takes IPv4 as well.
        anywhere = "::" if any(":" in address for address in addresses) else "0.0.0.0"
        self._server = ports.listen(anywhere, "", settings.port_range("HETCCL_PORTS"))
        self._server.setblocking(True)
        self.offer = Offer(addresses, self._server.getsockname()[1], secrets.token_hex(8))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Free the port. The connections that linger on it keep the kernel from giving it out."""
        self._server.shutdown(socket.SHUT_RDWR)
        self._thread.join(_CONNECT_SECONDS)
        self._server.close()

    def _serve(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                with contextlib.suppress(ConnectionError), self._server.accept()[0] as sock:
                    sock.sendall(self.offer.answer.encode())


def reached(offer: Offer) -> list[str]:
    """Return the addresses at which this host reaches the beacon."""

    def answers(address: str) -> bool:
        with (
            contextlib.suppress(OSError),
            socket.create_connection((address, offer.port), _CONNECT_SECONDS) as sock,
        ):
            return sock.makefile("rb").read(len(offer.answer) + 1) == offer.answer.encode()
        return False

    with concurrent.futures.ThreadPoolExecutor(len(offer.addresses)) as threads:
        results = list(threads.map(answers, offer.addresses))
    return [address for address, works in zip(offer.addresses, results, strict=True) if works]
