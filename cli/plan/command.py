"""The arguments of `hetccl plan`, and the cases that it simulates."""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hetccl.cli import topo
from hetccl.cli.bench import sweep
from hetccl.cli.bench.command import COMPRESS_HELP
from hetccl.engine.compression import parse_compression
from hetccl.engine.errors import UsageError

if TYPE_CHECKING:
    from hetccl.topology.collective import Collective
    from hetccl.topology.group_topology import GroupTopology

_COLLECTIVES = [name for name in sweep.COLLECTIVES if name not in ("sendrecv", "barrier")]
TCP_HELP = "Assume TCP, because the NICs have no RDMA."
COSTS_HELP = "Use the measured speeds in this file, from `hetccl bench --save-costs`."
_DOWN_HELP = "What if this NIC were down: NIC on all hosts, or HOSTS:NIC."
_ADD_HELP = "What if there were a copy of a domain or host: LEVEL for the last, or LEVEL=NAME."
_GROUP_HELP = "With racks like NVL72: compare this many hosts packed into few racks, and scattered."
_TIMELINE_HELP = "Also draw when each stage is busy."


def plan(
    files: Annotated[list[str], Argument(help=topo.FILES_HELP)],
    collective: Annotated[str, Option(help=f"One of {', '.join(_COLLECTIVES)}.")] = "all_reduce",
    size: Annotated[str, Option(help="The bytes of the largest array, such as 256M.")] = "1G",
    compress: Annotated[str, Option(help=COMPRESS_HELP)] = "none",
    root: Annotated[int, Option(min=0, help="The root's rank, if there is a root.")] = 0,
    down: Annotated[list[str] | None, Option(help=_DOWN_HELP)] = None,
    add: Annotated[list[str] | None, Option(help=_ADD_HELP)] = None,
    group: Annotated[int | None, Option(min=1, help=_GROUP_HELP)] = None,
    tcp: Annotated[bool, Option("--tcp", help=TCP_HELP)] = False,
    costs: Annotated[str, Option(help=COSTS_HELP)] = "",
    timeline: Annotated[bool, Option("--timeline", help=_TIMELINE_HELP)] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Simulate a collective on a described cluster, and explain where its time goes."""
    from hetccl.cli.plan import report, what_if
    from hetccl.topology.measured import Measured
    from hetccl.topology.predict.prediction import predict

    names = sweep.parse_collectives(collective)
    nbytes = sweep.parse_bytes("--size", size)
    if len(names) > 1 or names[0] not in _COLLECTIVES:
        raise UsageError(f"--collective is {collective!r}; use one of {', '.join(_COLLECTIVES)}")
    fleet = topo.read(files)
    assumed = what_if.Assumptions(tcp, Measured.load(costs))
    topologies = {"as described": what_if.form(fleet, assumed)}
    for request in add or ():
        fleet = what_if.added(fleet, request)
    changes = [f"{request} added" for request in add or ()]
    changes += [f"{nic} down" for nic in down or ()]
    if changes:
        topologies[f"with {', '.join(changes)}"] = what_if.form(fleet, assumed, down or ())
    explained = list(topologies)[-1]
    cases = {
        title: predict(topology, _call(topology, names[0], nbytes, root, compress))
        for title, topology in topologies.items()
    }
    for title, part in what_if.placements(fleet, group).items():
        if down:
            title += ", no NIC down"
        placed = what_if.form(part, assumed)
        # These are not the ranks that --root counts.
        cases[title] = predict(placed, _call(placed, names[0], nbytes, 0, compress))
    if as_json:
        print(json.dumps(report.document(cases), indent=1), flush=True)
    else:
        report.show(cases, explained, timeline)


def _call(
    topology: "GroupTopology", name: str, nbytes: int, root: int, compress: str
) -> "Collective":
    from hetccl.engine.datatypes import FLOAT32, Op
    from hetccl.topology.collective import Collective, Kind

    kind = Kind(name)
    shape = sweep.COLLECTIVES[name]
    if shape.rooted and root >= topology.size:
        raise UsageError(f"--root is {root}, but the ranks are 0 to {topology.size - 1}; use one")
    compression = parse_compression(compress)
    if compression and (shape.rooted or not shape.reduces):
        raise UsageError(f"{name} cannot be compressed; only all_reduce and reduce_scatter can")
    least = FLOAT32.size * (topology.size if kind.has_blocks else 1)
    if nbytes < least:
        raise UsageError(f"--size is {nbytes} bytes; {name} on these ranks needs at least {least}")
    splits = (nbytes // least,) * topology.size if kind is Kind.ALL_TO_ALL else ()
    return Collective(
        kind,
        FLOAT32,
        elements=nbytes // least,
        op=Op.SUM if shape.reduces else None,
        root=root if shape.rooted else None,
        sent=splits,
        received=splits,
        compress=compression,
    )
