"""Opens listening sockets, on a port that the kernel chooses or on one that a firewall allows."""

import errno
import secrets
import socket

from hetccl.border.tcp.rails import new_socket
from hetccl.engine.errors import UsageError


def listen(ip: str, device: str, allowed: range | None) -> socket.socket:
    """Listen on an address, and with a `device` only for what arrives on that NIC."""
    if allowed is None:
        return _listen_on(ip, device, 0)
    first = secrets.randbelow(len(allowed))  # So that the ranks of a host rarely try the same.
    for port in (*allowed[first:], *allowed[:first]):
        try:
            return _listen_on(ip, device, port)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
    raise UsageError(
        f"no port from {allowed[0]} to {allowed[-1]} is free on {ip}; give HETCCL_PORTS two ports "
        "for each rank of the host, and a few more"
    )


def _listen_on(ip: str, device: str, port: int) -> socket.socket:
    sock = new_socket(ip, device)
    try:
        # Connections linger on a port, and whoever listens there next needs this set on both.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((ip, port))
        sock.listen(socket.SOMAXCONN)
    except OSError:
        sock.close()
        raise
    return sock
