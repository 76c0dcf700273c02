"""What `hetccl advise` prints."""

from collections.abc import Sequence

from hetccl.advice.devices import GIB, NOMINAL, UTILIZATION, Devices
from hetccl.advice.ranking import verdict
from hetccl.advice.workload import Estimate, Workload
from hetccl.cli import display

VERSION = 1


def document(
    work: Workload, pool: Sequence[Devices], ranked: Sequence[Estimate]
) -> dict[str, object]:
    islands = [
        {
            "vendor": devices.island.vendor,
            "devices": devices.size,
            "tokens_per_second": devices.tokens_per_second,
            "speed_is_nominal": devices.is_speed_nominal,
            "memory_bytes": round(devices.memory),
            "memory_is_nominal": devices.is_memory_nominal,
        }
        for devices in pool
    ]
    layouts = [
        {
            "layout": each.name,
            "tokens_per_second": each.tokens_per_second if each.fits else None,
            "memory_bytes": round(each.memory.needed),
            "missing_bytes": max(0, round(each.memory.missing)),
            "memory_island": each.memory.devices.number,
            "bottleneck": each.bottleneck if each.fits else "memory",
            "changes_arithmetic": each.changes_arithmetic,
            "lines": each.lines,
        }
        for each in ranked
    ]
    return {
        "version": VERSION,
        "simulated": True,
        "verdict": verdict(ranked),
        "parameters": work.model.parameters,
        "batch": work.batch,
        "length": work.length,
        "islands": islands,
        "layouts": layouts,
    }


def show(work: Workload, pool: Sequence[Devices], ranked: Sequence[Estimate]) -> None:
    console = display.console(min_width=120)
    lines = [verdict(ranked)]
    if not ranked[0].fits:
        recompute = "" if work.recomputes else "--recompute, "
        lines.append(f"Try {recompute}a shorter --length, or more devices.")
    lines += [
        "",
        f"SIMULATED, not measured: {work.model.parameters / 1e9:.3g} billion parameters, "
        f"{work.batch:,} rows of {work.length:,} tokens a step",
        *map(_assumptions, pool),
    ]
    if any(devices.is_speed_nominal or devices.is_memory_nominal for devices in pool):
        lines.append("Replace the nominal figures with your own, by --speed and --memory.")
    console.print("\n".join([*lines, ""]), soft_wrap=True)
    table = display.table("", "layout", "tokens/s", "memory a device", "bottleneck", "arithmetic")
    table.columns[2].justify = "right"
    for number, each in enumerate(ranked, 1):
        needed, devices = each.memory.needed / GIB, each.memory.devices
        table.add_row(
            str(number),
            each.name,
            f"{each.tokens_per_second:,.0f}" if each.fits else "-",
            f"{needed:,.1f} of {devices.memory / GIB:,g} GiB ({devices.island.vendor})",
            each.bottleneck if each.fits else "does not fit",
            "CHANGED" if each.changes_arithmetic else "exact",
        )
    console.print(table)
    for number, each in enumerate(ranked, 1):
        if each.fits:
            heading = f"\nFor {number}, {each.name}:"
            console.print("\n    ".join([heading, *each.lines]), soft_wrap=True)


def _assumptions(devices: Devices) -> str:
    nominal = NOMINAL[devices.island.vendor]
    speed = f"{devices.tokens_per_second:,.0f} tokens/s"
    if devices.is_speed_nominal:
        speed += f" (NOMINAL: {UTILIZATION:.0%} of the peak of {nominal.name})"
    memory = f"{devices.memory / GIB:,g} GiB{' (NOMINAL)' if devices.is_memory_nominal else ''}"
    return f"  {devices.name}: {devices.size:,} x {speed}, {memory}"
