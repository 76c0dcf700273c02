"""`hetccl doctor`'s check of the limits that `ulimit` or a container sets."""

import math
import resource
from collections.abc import Iterator
from pathlib import Path

from hetccl.border import pci
from hetccl.cli.doctor.findings import Finding, Severity
from hetccl.engine.exhaustion import soft_limit

_MIN_OPEN_FILES = 4096  # A link takes up to about 20, and an all-to-all has one to every rank.
_MIN_THREADS = 1024
_MIN_LOCKED_BYTES = 2 << 30  # The pool, and what large transfers add to it.
_PIDS_LIMIT = Path("fs/cgroup/pids.max")


def check_limits(has_rdma: bool) -> Iterator[Finding]:
    """The soft limit on open files has been raised to the hard one by now, as in a job."""
    files, locked = soft_limit(resource.RLIMIT_NOFILE), soft_limit(resource.RLIMIT_MEMLOCK)
    of_container = pci.read(pci.SYSFS / _PIDS_LIMIT)
    threads = min(
        soft_limit(resource.RLIMIT_NPROC),
        int(of_container) if of_container.isdecimal() else math.inf,
    )
    address_space = soft_limit(resource.RLIMIT_AS)
    if files < _MIN_OPEN_FILES:
        text = f"a process may have {files} open files, which a large job passes"
        fix = "raise `ulimit -Hn`, or a container's --ulimit nofile, to 65536"
        yield Finding(Severity.WARN, "limits", text, fix)
    if threads < _MIN_THREADS:
        text = f"{threads} processes and threads may run, and each rank takes dozens"
        yield Finding(
            Severity.WARN, "limits", text, "raise `ulimit -u`, or a container's --pids-limit"
        )
    if has_rdma and locked < _MIN_LOCKED_BYTES:
        text = f"{locked / 2**20:g} MiB may be locked (memlock), and RDMA registers more"
        fix = "run `ulimit -l unlimited`, or start the container with --ulimit memlock=-1"
        yield Finding(Severity.WARN, "limits", text, fix)
    if address_space < math.inf:
        text = (
            f"a process has {address_space / 2**30:.3g} GiB of addresses, and drivers reserve more"
        )
        yield Finding(Severity.WARN, "limits", text, "run `ulimit -v unlimited`")
