"""Units, timers and the printing of figures. MPI's ranks import this, so it needs no torch."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
REPEATS = 5


def seconds_of(call: Callable[[], object]) -> float:
    """Times one call."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def mean_seconds(call: Callable[[], object], iterations: int) -> float:
    """Makes the call back to back, and returns the mean time of one."""
    start = time.perf_counter()
    for _ in range(iterations):
        call()
    return (time.perf_counter() - start) / iterations


def memory(field: str) -> int:
    """Returns a field of /proc/self/status, such as `VmRSS`, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * KIB for line in lines if line.startswith(field))


def spread(values: Sequence[float], digits: int = 2) -> str:
    """Formats the median, with the range in brackets."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def run_parts(parts: Mapping[str, Callable[[], object]]) -> None:
    """Runs the parts of a benchmark that the command line names, or all if it names none."""
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"there is no benchmark {unknown.pop()!r}; use some of {', '.join(parts)}")
    for part in sys.argv[1:] or parts:
        parts[part]()


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|", flush=True)
