"""Turns `--vendors` into the settings of each rank."""

import os
from typing import NamedTuple

from hetccl.engine.errors import UsageError
from hetccl.vendors import CAPABILITIES, VENDORS, builds

_DEFAULT_RANKS = 2
_MAX_RANKS = 64

Environment = dict[str, str]


class VendorRequest(NamedTuple):
    """One entry of `--vendors`, such as `nvidia:2`."""

    vendor: str
    ranks: int | None
    """The number of ranks, or None if the entry gives none."""


def parse_vendors(text: str) -> list[VendorRequest]:
    requests: dict[str, VendorRequest] = {}
    for entry in text.lower().split(","):
        vendor, colon, count = (part.strip() for part in entry.partition(":"))
        if vendor not in CAPABILITIES:
            raise UsageError(f"--vendors has no {vendor!r}; use some of {', '.join(CAPABILITIES)}")
        is_positive = count.isdecimal() and len(count) < 9 and int(count) > 0
        if colon and not is_positive:
            raise UsageError(f"--vendors asks for {count!r} {vendor} ranks; write {vendor}:2, say")
        if vendor in requests:
            raise UsageError(f"--vendors names {vendor} twice; give it one count, as in {vendor}:4")
        requests[vendor] = VendorRequest(vendor, int(count) if colon else None)
    return list(requests.values())


def count_devices() -> dict[str, int]:
    return {name: vendor.device_count() for name, vendor in VENDORS.items()}


def with_total(
    requests: list[VendorRequest] | None, devices: dict[str, int], total: int
) -> list[VendorRequest]:
    """Shares `total` ranks among the vendors that have no count of their own."""
    present = [VendorRequest(vendor, None) for vendor, count in devices.items() if count]
    requests = requests or present or [VendorRequest("cpu", None)]
    open_ended = [request.vendor for request in requests if request.ranks is None]
    left = total - sum(request.ranks or 0 for request in requests)
    if left < len(open_ended) or (left and not open_ended):
        raise UsageError(f"-g and -t ask for {total} ranks, and --vendors for others; drop one")
    shares = {
        vendor: len(range(index, left, len(open_ended))) for index, vendor in enumerate(open_ended)
    }
    return [VendorRequest(vendor, ranks or shares[vendor]) for vendor, ranks in requests]


def local_ranks(
    requests: list[VendorRequest] | None, devices: dict[str, int], emulate: bool | None
) -> list[Environment]:
    """Returns the settings of a rank on each real device. An absent vendor is emulated."""
    present = [VendorRequest(vendor, None) for vendor, count in devices.items() if count]
    requests = requests or present or [VendorRequest("cpu", None)]
    if sum(request.ranks or 0 for request in requests) > _MAX_RANKS:
        raise UsageError(f"one machine can run {_MAX_RANKS} ranks; use torchrun or srun for more")
    ranks: list[Environment] = []
    for vendor, wanted in requests:
        real = 0 if emulate else devices.get(vendor, 0)
        if real and (wanted or 0) > real:
            raise UsageError(
                f"there are {real} {vendor} devices, not {wanted}; ask for fewer, or add --emulate"
            )
        settings = _settings(vendor, absent=not real, emulate=emulate)
        default = min(real, _DEFAULT_RANKS) if builds.runs_on_emulated_gpu() else real
        for local_rank in range(wanted or default or _DEFAULT_RANKS):
            ranks.append({**settings, "LOCAL_RANK": str(local_rank)})
    return ranks


def rank_in_job(
    requests: list[VendorRequest] | None, rank: int, size: int, emulate: bool | None
) -> Environment:
    """Returns the settings to add for a rank that torchrun or srun started.

    A rank uses its own device. Only one that has none takes a vendor from `requests`, by rank.
    """
    if os.environ.get("HETCCL_VENDOR"):
        return {} if emulate is None else {"HETCCL_EMULATE": str(int(emulate))}
    if not requests or (not emulate and any(count_devices().values())):
        return {}
    vendors = [vendor for vendor, count in requests for _ in range(count or _DEFAULT_RANKS)]
    if len(vendors) != size and "cpu" in vendors and not emulate:
        return {}
    return _settings(vendors[rank * len(vendors) // size], absent=True, emulate=emulate)


def _settings(vendor: str, absent: bool, emulate: bool | None) -> Environment:
    emulated = absent and vendor != "cpu"
    if emulated and emulate is False:
        raise UsageError(
            f"no {vendor} device was found; install its driver and its build of torch, or drop "
            "--no-emulate"
        )
    return {"HETCCL_VENDOR": vendor, "HETCCL_EMULATE": str(int(emulated))}
