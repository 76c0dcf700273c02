"""`hetccl bench`."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import psutil
from typer import Option

from hetccl import settings
from hetccl.bootstrap import launchers
from hetccl.cli import processes, rank_layout
from hetccl.cli.bench import sweep
from hetccl.engine.compression import parse_compression
from hetccl.engine.errors import HetcclError, UsageError

VENDORS_HELP = "The ranks to start, such as nvidia,amd or nvidia:3,cpu:1. By default, all devices."
EMULATE_HELP = "Always or never emulate. By default, only a vendor that is absent is emulated."
_COSTS_HELP = "Only measure the links' speeds, and save them here for HETCCL_COSTS."
_TRACE_HELP = "Write a timeline of each collective's largest call here, for Perfetto."
_DEVICES_HELP = "Ranks that this command starts, each a process with one device."
_CYCLES_HELP = "Times to repeat the table, or 0 for ever."
_BLOCKING_HELP = "Wait for the device after each call; with 1 or 3, for the other ranks too."
_AVERAGE_HELP = "Whose time to report: 0 rank 0's, 1 the mean, 2 the least, 3 the most."
COMPRESS_HELP = "Round sums where they cross between islands: bf16, int8 or none."
_COLLECTIVE_HELP = f"Some of {', '.join(sweep.COLLECTIVES)}, or all."


def bench(
    vendors: Annotated[str | None, Option(help=VENDORS_HELP)] = None,
    collective: Annotated[str, Option(help=_COLLECTIVE_HELP)] = "all_reduce",
    first: Annotated[
        str | None,
        Option("-b", "--minbytes", help="The smallest size in bytes, such as 1K. [default: 8]"),
    ] = None,
    last: Annotated[
        str | None, Option("-e", "--maxbytes", help="The largest size. [default: 32M]")
    ] = None,
    factor: Annotated[
        int | None,
        Option("-f", "--stepfactor", min=1, help="The factor between two sizes. [default: 4]"),
    ] = None,
    step: Annotated[
        str | None, Option("-i", "--stepbytes", help="The bytes between two sizes, in place of -f.")
    ] = None,
    iterations: Annotated[
        int, Option("-n", "--iters", min=1, help="Timed calls of each size.")
    ] = 20,
    warmups: Annotated[int, Option("-w", "--warmup_iters", min=0, help="Untimed calls first.")] = 5,
    datatype: Annotated[str, Option("-d", "--datatype", help="An NCCL type, or all.")] = "float",
    op: Annotated[str, Option("-o", "--op", help="sum, prod, max, min, avg, or all.")] = "sum",
    root: Annotated[str, Option("-r", "--root", help="The root's rank, or all.")] = "0",
    checks: Annotated[
        int, Option("-c", "--check", min=0, help="Calls whose result is checked.")
    ] = 1,
    devices: Annotated[int, Option("-g", "--ngpus", min=1, max=64, help=_DEVICES_HELP)] = 1,
    threads: Annotated[int, Option("-t", "--nthreads", min=1, max=64, help="Multiplies -g.")] = 1,
    timeout: Annotated[int, Option("-T", "--timeout", min=0, help="The timeout in seconds.")] = 300,
    aggregated: Annotated[int, Option("-m", "--agg_iters", min=1, help="Multiplies -n.")] = 1,
    cycles: Annotated[int, Option("-N", "--run_cycles", min=0, help=_CYCLES_HELP)] = 1,
    blocking: Annotated[int, Option("-z", "--blocking", min=0, max=3, help=_BLOCKING_HELP)] = 0,
    average: Annotated[int, Option("-a", "--average", min=0, max=3, help=_AVERAGE_HELP)] = 1,
    output_file: Annotated[
        Path | None, Option("-J", "--output_file", help="Also write the JSON document here.")
    ] = None,
    compare: Annotated[
        str | None, Option(help="Also time gloo, or native: one vendor alone.")
    ] = None,
    compress: Annotated[str, Option(envvar="HETCCL_COMPRESS", help=COMPRESS_HELP)] = "none",
    emulate: Annotated[bool | None, Option("--emulate/--no-emulate", help=EMULATE_HELP)] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
    save_costs: Annotated[str | None, Option(help=_COSTS_HELP)] = None,
    trace: Annotated[Path | None, Option(dir_okay=False, writable=True, help=_TRACE_HELP)] = None,
) -> None:
    """Time and check collectives, with the flags and output of nccl-tests.

    Starts the ranks on this machine. Under a launcher, such as `hetccl run`, torchrun, srun or
    mpirun, it joins the job instead. The other flags of nccl-tests are taken, and ignored.
    """
    if trace and save_costs:
        raise UsageError("--save-costs runs no collective of the table; drop it or --trace")
    if compare not in (None, "gloo", "native"):
        raise UsageError(f"--compare has no {compare!r}; use gloo or native")
    requests = None if vendors is None else rank_layout.parse_vendors(vendors)
    config = sweep.Sweep(
        collectives=sweep.parse_collectives(collective),
        types=sweep.parse_types(datatype),
        ops=sweep.parse_ops(op),
        root=sweep.parse_root(root),
        sizes=sweep.parse_sizes(first, last, factor, step),
        iterations=iterations * aggregated,
        warmups=warmups,
        checks=checks,
        baseline=compare,
        timeout=timeout or settings.DEFAULT_TIMEOUT,
        trace=trace,
        cycles=cycles,
        blocking=blocking,
        average=average,
        output_file=output_file,
        compress=parse_compression(compress.lower()) or "none",
    )
    rank_and_size = launchers.place_among_others()
    rank, size = rank_and_size or (0, 1)
    if rank == 0:  # It writes the file only at the end, which is too late to find a bad path.
        for flag, file in (("--save-costs", save_costs), ("--trace", trace), ("-J", output_file)):
            if file:
                require_writable(flag, Path(file))
    if emulate is None and settings.flag("HETCCL_EMULATE"):
        emulate = True
    count = devices * threads
    if rank_and_size:
        config.require_ranks(size * count)
        rank_main = _rank_main(config, as_json, save_costs)

        def join() -> int:
            own, everyone = launchers.place() or (0, 1)
            os.environ.update(rank_layout.rank_in_job(requests, own, everyone, emulate))
            return rank_main(*launchers.connect(config.timeout))

        wrong = join() if count == 1 else _join_as_several(join, rank, size, count)
    else:
        wrong = _run_local_ranks(config, requests, count, emulate, as_json, save_costs)
    if wrong:
        raise HetcclError(f"{wrong} elements were wrong")


def require_writable(flag: str, file: Path) -> None:
    if file.is_dir():
        raise UsageError(f"{file} is a folder; give {flag} the name of a file")
    if not os.access(file.parent, os.W_OK):
        raise UsageError(f"cannot write in {file.parent}; give {flag} a file in another folder")


def _join_as_several(join: Callable[[], int], rank: int, size: int, count: int) -> int:
    """Stands for `count` ranks of the job, as a process of nccl-tests does with -g."""
    host, port = launchers.store_address()
    first_device = (settings.local_rank() or 0) * count

    def join_as(index: int) -> int:
        os.environ.update(RANK=str(rank * count + index), WORLD_SIZE=str(size * count))
        os.environ.update(LOCAL_RANK=str(first_device + index))
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
        return join()

    return processes.in_children([partial(join_as, index) for index in range(count)])[0]


def _run_local_ranks(
    config: sweep.Sweep,
    requests: list[rank_layout.VendorRequest] | None,
    count: int,
    emulate: bool | None,
    as_json: bool,
    save_costs: str | None,
) -> int:
    """Starts the ranks on this machine, and returns how many elements were wrong."""
    if not requests:
        vendor = settings.named_vendor()
        if vendor:
            requests = [rank_layout.VendorRequest(vendor, None)]
    # Asking a driver can start its runtime, which does not survive the fork into ranks.
    (devices,) = processes.in_children([rank_layout.count_devices])
    if count > 1:
        requests = rank_layout.with_total(requests, devices, count)
    ranks = rank_layout.local_ranks(requests, devices, emulate)
    config.require_ranks(len(ranks))
    on_host = sum(r["HETCCL_VENDOR"] == "cpu" or r["HETCCL_EMULATE"] == "1" for r in ranks)
    needed = 2 * config.sizes[-1] * on_host
    free = psutil.virtual_memory().available
    if needed > free:
        raise UsageError(f"the arrays need {needed >> 20} MiB, but {free >> 20} are free; lower -e")
    return processes.run_ranks(ranks, _rank_main(config, as_json, save_costs))[0]


def _rank_main(config: sweep.Sweep, as_json: bool, save_costs: str | None) -> Callable[..., int]:
    from hetccl.cli.bench import calibration, measure

    if save_costs:
        return partial(calibration.run_rank, save_costs, config.timeout)
    return partial(measure.run_rank, config, as_json)
