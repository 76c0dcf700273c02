"""Starts whole programs as a user would: by hand, or with torchrun."""

import socket
import subprocess
import sys

from harness import programs

from support.jobs import DEADLINE, ranks_of

LOOPBACK = {"HETCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def free_port():
    """Returns a loopback port that the kernel gives to no other socket for a minute.

    A closed connection lingers on it. A server can still ask for it, with SO_REUSEADDR.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return str(probe.getsockname()[1])


def start(arguments, settings=(), **options):
    """Starts Python with these arguments, on loopback, with pipes for its output."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return programs.start(
        [sys.executable, *arguments], LOOPBACK | dict(settings), **pipes, **options
    )


def finish(*processes):
    return programs.finish(processes, DEADLINE)


def by_hand(layout, arguments):
    ranks = ranks_of(layout) if isinstance(layout, str) else layout
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": str(len(ranks))}
    return finish(
        *(start(arguments, {**job, **own, "RANK": str(r)}) for r, own in enumerate(ranks))
    )


def torchrun(ranks, arguments):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return finish(start([*launcher, *address, *arguments]))[0]
