"""What a host tells the launcher of itself, before any rank starts."""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from typing import NamedTuple

import msgspec

from hetccl.border.handshake import PROTOCOL
from hetccl.border.tcp import nics
from hetccl.cli import processes, rank_layout
from hetccl.engine.errors import HetcclError
from hetccl.vendors import VENDORS, builds

_DRIVER_SECONDS = 120


class Facts(NamedTuple):
    python: str
    torch: str
    """torch's version, or empty if it is not installed."""
    network: str
    devices: dict[str, int]
    """The number that torch sees, by vendor."""
    drivers: list[str]
    """The vendors whose drivers are loaded."""
    has_emulated_gpu: bool
    folder: str
    script: str
    """A digest of the script, or empty if it is not there."""


def release() -> str:
    return f"{importlib.metadata.version('hetccl')} (protocol {PROTOCOL})"


def gather(script: str, kind: str) -> Facts:
    """`kind` says what the script is: a `file`, a `module` or a `program`.

    A new process finds them, since only that heeds the job's LD_LIBRARY_PATH and PYTHONPATH.
    """
    command = [sys.executable, "-P", "-m", __name__, script, kind]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise HetcclError(f"the devices cannot be counted: {last or f'status {done.returncode}'}")
    return msgspec.convert(json.loads(done.stdout.splitlines()[-1]), Facts)


def _gather_here(script: str, kind: str) -> Facts:
    try:
        torch = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        torch = ""
    # A driver can hang.
    (devices,) = processes.in_children([rank_layout.count_devices], _DRIVER_SECONDS)
    return Facts(
        python=sys.executable,
        torch=torch,
        network=nics.network_id(),
        devices=devices,
        drivers=[name for name, vendor in VENDORS.items() if vendor.has_driver()],
        has_emulated_gpu=builds.runs_on_emulated_gpu(),
        folder=os.getcwd(),
        script=_digest(script, kind),
    )


def _digest(script: str, kind: str) -> str:
    """Only a file is compared, since each host may have its own build of anything else."""
    if kind == "program":
        return kind if shutil.which(script) else ""
    if kind == "module":
        sys.path.insert(0, os.getcwd())
        package, _, _ = script.partition(".")
        return kind if package and importlib.util.find_spec(package) else ""
    try:
        with open(script, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


if __name__ == "__main__":
    print(f"\n{json.dumps(_gather_here(*sys.argv[1:]))}")
