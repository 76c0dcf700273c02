"""Measures hetccl beside Gloo, Open MPI, MPICH and the limits. Needs root, for its own network."""

import argparse
import importlib.metadata
import json
import os
import platform
import sys
from collections.abc import Iterator
from itertools import chain, groupby, product
from pathlib import Path
from typing import Any

from harness.figures import GIB, KIB, MIB
from harness.hosts import hosts
from harness.wire import measure_wire

from compare import enqueue
from compare.cases import COLLECTIVES, TYPES, Case
from compare.jobs import MPIS, TUNED, library_of, started, take_turns
from compare.plots import draw
from compare.report import SIZES, Figure, report

VERSION = 1
PEERS = ("Gloo", *MPIS)
LAYOUTS = {"host": "cpu:2@a", "tcp": "cpu:1@a,cpu:1@b", "crowded": "cpu:2@a,cpu:2@b"}
"""The layout of each part that times collectives."""
PARTS = (*LAYOUTS, "wire", "enqueue")


def is_measured(part: str, case: Case) -> bool:
    """Leaves out what would take minutes and tell nothing new."""
    if part == "host":
        return case.reduces or case.dtype == "float32" or case.nbytes < GIB
    if part == "crowded":
        return case == ("all_reduce", "float32", KIB)
    few = (SIZES[name] for name in ("8", "64K", "1M", "16M"))
    return case.dtype == "float32" and (case.collective == "all_reduce" or case.nbytes in few)


def takes_part(name: str, part: str, case: Case) -> bool:
    if name in ("copy", "wire"):
        is_here = name == {"host": "copy", "tcp": "wire"}.get(part)
        return is_here and (case.collective, case.dtype) == ("all_reduce", "float32")
    if name == "Communicator":
        return part == "host" and case.nbytes <= 16 * MIB
    if library_of(name) not in MPIS:
        return True
    if case.collective != "all_reduce" or case.nbytes < 64 * KIB:
        is_wanted = name not in TUNED
    else:
        is_wanted = name in TUNED or case.nbytes < GIB  # There is no memory for both.
    # Among more ranks than cores, an MPI spins while its peer waits for one.
    return is_wanted and (part == "host" or (part, library_of(name)) == ("tcp", "Open MPI"))


def measure(part: str, asked: argparse.Namespace) -> Iterator[Figure]:
    every = product(asked.collectives, asked.types, (SIZES[name] for name in asked.sizes))
    measured = (case for case in map(Case._make, every) if is_measured(part, case))
    peers = [name for name in (*PEERS, *TUNED) if library_of(name) in asked.peers]
    for _, batch in groupby(measured, lambda case: case.collective == "all_reduce"):
        cases = {
            case: [
                name
                for name in ("hetccl", "Communicator", *peers, "copy", "wire")
                if takes_part(name, part, case)
            ]
            for case in batch
        }
        needed = [*dict.fromkeys(chain(*cases.values()))]
        with started(needed, LAYOUTS[part], max(case.nbytes for case in cases)) as ranks:
            for case, names in cases.items():
                print(part, *case, file=sys.stderr)
                yield Figure(part, *case, take_turns({name: ranks[name] for name in names}, case))


def measure_all(asked: argparse.Namespace) -> dict[str, Any]:
    wire = measure_wire() if "wire" in asked.parts else []
    figures = [*enqueue.measure()] if "enqueue" in asked.parts else []
    with hosts(1) as (alone,):
        alone.enter()  # No launcher or peer can then listen on anything but loopback.
        figures += [f for part in LAYOUTS if part in asked.parts for f in measure(part, asked)]
    return {
        "version": VERSION,
        "machine": f"{os.cpu_count()} {platform.machine()} cores",
        "python": platform.python_version(),
        "packages": {name: importlib.metadata.version(name) for name in ("hetccl", "torch")},
        "figures": [figure._asdict() for figure in figures],
        "wire": wire,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options = {"parts": PARTS, "peers": PEERS, "collectives": COLLECTIVES, "types": TYPES}
    for name, choices in (options | {"sizes": SIZES}).items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=[*choices])
    parser.add_argument("--into", type=Path, default="build/compare", help="for figures and plots")
    parser.add_argument("--again", action="store_true", help="report the figures that are there")
    asked = parser.parse_args()
    path = asked.into / "figures.json"
    if not asked.again:
        asked.into.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure_all(asked)) + "\n")
    stored = json.loads(path.read_bytes())
    if stored["version"] != VERSION:
        parser.error(f"{path} has version {stored['version']}, not {VERSION}; measure again")
    figures = [Figure(**figure) for figure in stored["figures"]]
    print(*report(figures), sep="\n")
    draw(figures, asked.into)


if __name__ == "__main__":
    main()
