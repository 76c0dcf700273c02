"""Recognises the errors of a process that has run out of descriptors, memory or threads."""

import contextlib
import errno
import math
import os
import resource
from collections.abc import Iterator

from hetccl.engine.errors import HetcclError

CANNOT_START = "this rank cannot start: "
_NO_THREAD = ("can't start new thread", os.strerror(errno.EAGAIN))  # From Python, and from C++.


def raise_descriptor_limit() -> None:
    """Raise the soft limit to the hard one, as NCCL does. 1024 is too few for a large job."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # Some sandboxes refuse it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


@contextlib.contextmanager
def explaining_system_errors() -> Iterator[None]:
    """Turn an error of the system, while a rank starts, into a `HetcclError` that says why."""
    try:
        yield
    except HetcclError:
        raise
    except (OSError, MemoryError, RuntimeError) as error:
        reason = explain_exhaustion(error) or f"{type(error).__name__}: {error}"
        raise HetcclError(CANNOT_START + reason) from error


def explain_exhaustion(error: BaseException) -> str:
    """Say what has run out, and the fix. The result is empty for any other error."""

    def is_errno(*codes: int) -> bool:  # The engine's errors have only the text.
        return any(os.strerror(code) in str(error) for code in codes)

    if isinstance(error, HetcclError):  # It may be about another rank.
        return ""
    if is_errno(errno.EMFILE, errno.ENFILE):
        return (
            f"it has run out of file descriptors, with a limit of {_limit(resource.RLIMIT_NOFILE)} "
            "open files; raise `ulimit -n`, or a container's --ulimit nofile"
        )
    if isinstance(error, MemoryError) or is_errno(errno.ENOMEM):
        return (
            "it has run out of memory; free some, or raise a container's limit or `ulimit -v`, "
            f"which is {_limit(resource.RLIMIT_AS, 1024)}"
        )
    if isinstance(error, RuntimeError) and str(error) in _NO_THREAD:
        return (
            "it has run out of threads, or of memory for their stacks; raise a container's "
            f"--pids-limit or `ulimit -u`, which is {_limit(resource.RLIMIT_NPROC)}"
        )
    return ""


def soft_limit(kind: int) -> float:
    soft, _ = resource.getrlimit(kind)
    return math.inf if soft == resource.RLIM_INFINITY else soft


def _limit(kind: int, unit: int = 1) -> str:
    soft = soft_limit(kind)
    return "unlimited" if soft == math.inf else str(soft // unit)
