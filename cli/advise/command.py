"""The arguments of `hetccl advise`."""

import json
from typing import Annotated

from typer import Argument, Option

from hetccl.cli import topo
from hetccl.cli.plan.command import COSTS_HELP, TCP_HELP

_MODEL_HELP = "A Hugging Face config.json or its folder, or a parameter count such as 7B."
_SPEED_HELP = "The tokens a second of one device on this model, by vendor or island: nvidia=9000."
_TFLOPS_HELP = "Instead of --speed, the TFLOP/s that one device reaches in training: amd=450."
_MEMORY_HELP = "The GiB of one device, by vendor or island: nvidia=80."
_RECOMPUTE_HELP = "The model checkpoints each layer's activations."
_MAX_ROWS = _MAX_LENGTH = 1 << 24


def advise(
    files: Annotated[list[str], Argument(help=topo.FILES_HELP)],
    model: Annotated[str, Option(help=_MODEL_HELP)],
    batch: Annotated[int, Option(min=1, max=_MAX_ROWS, help="Rows a step, over all devices.")],
    length: Annotated[int, Option(min=1, max=_MAX_LENGTH, help="Tokens a row.")],
    speed: Annotated[list[str] | None, Option(help=_SPEED_HELP)] = None,
    tflops: Annotated[list[str] | None, Option(help=_TFLOPS_HELP)] = None,
    memory: Annotated[list[str] | None, Option(help=_MEMORY_HELP)] = None,
    recompute: Annotated[bool, Option("--recompute", help=_RECOMPUTE_HELP)] = False,
    tcp: Annotated[bool, Option("--tcp", help=TCP_HELP)] = False,
    costs: Annotated[str, Option(help=COSTS_HELP)] = "",
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> int:
    """Predict whether more nodes make training faster, and rank the ways to use them."""
    from hetccl.advice.devices import devices_of
    from hetccl.advice.model import read_model
    from hetccl.advice.ranking import rank_layouts
    from hetccl.advice.workload import Workload
    from hetccl.cli.advise import report
    from hetccl.cli.plan import what_if
    from hetccl.topology.measured import Measured

    work = Workload(read_model(model), batch, length, recompute)
    topology = what_if.form(topo.read(files), what_if.Assumptions(tcp, Measured.load(costs)))
    pool = devices_of(topology, work.token_flops, speed or (), tflops or (), memory or ())
    ranked = rank_layouts(work, topology, pool)
    if as_json:
        print(json.dumps(report.document(work, pool, ranked), indent=1), flush=True)
    else:
        report.show(work, pool, ranked)
    return 0 if ranked[0].fits else 1
