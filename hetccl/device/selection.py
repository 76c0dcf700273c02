"""Which of the host's devices a rank works on."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hetccl import settings
from hetccl.engine.errors import UsageError, VendorError
from hetccl.engine.failures import RankNames
from hetccl.vendors.base import Vendor


class DeviceRequest(NamedTuple):
    """What the creator of a group knows about the device."""

    device_id: int | None = None
    """The device that `init_process_group(device_id=...)` names."""
    local_rank: Callable[[], int] = lambda: 0
    """Finds the rank's place among those of its host, where no launcher has said."""


def torch_module(vendor: Vendor) -> Any:
    """The vendor's module, such as `torch.cuda`. Its adapter has imported torch."""
    return getattr(sys.modules["torch"], vendor.device_type)


def select(vendor: Vendor, request: DeviceRequest) -> int:
    """The device's index. It becomes torch's current device, unless the user has chosen that."""
    if not (count := vendor.device_count()):
        raise VendorError(
            f"no {vendor.name} device is visible; set HETCCL_VENDOR=cpu to do without, "
            "or HETCCL_EMULATE=1 to emulate one"
        )
    module = torch_module(vendor)
    in_use = _devices_in_use(vendor, count)
    local_rank = settings.local_rank()
    current = module.current_device() if module.is_initialized() else 0
    if request.device_id is not None:
        if request.device_id >= count:
            raise UsageError(f"device_id is {request.device_id}, but there are {count} devices")
        index = request.device_id
    elif current:
        index = current
    elif local_rank is not None and local_rank % count in in_use:
        index = local_rank % count
    elif 0 in in_use or len(in_use) == 1:
        index = in_use[0]
    elif count == 1:
        index = 0
    else:
        index = (request.local_rank() if local_rank is None else local_rank) % count
    if not current:
        module.set_device(index)
    return int(index)


def _devices_in_use(vendor: Vendor, count: int) -> list[int]:
    """torch reports device 0 as current by default. Only a context shows that it was chosen."""
    module = torch_module(vendor)
    if not module.is_initialized():
        return []
    if vendor.device_type != "cuda":
        return [module.current_device()]
    has_context = sys.modules["torch"]._C._cuda_hasPrimaryContext
    return [index for index in range(count) if has_context(index)]


def identity(index: int, bus_id: str) -> str:
    """A name that is equal for ranks that the vendor's library would take to share a device."""
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").split(",")
    name = bus_id or (visible[index] if visible[0] and index < len(visible) else str(index))
    # Ranks that share a GPU on purpose tell NCCL that they are on different hosts.
    return f"{name} on {os.environ.get('NCCL_HOSTID') or settings.host_name()}"


def refuse_shared_devices(
    identities: Sequence[str], islands: Sequence[Sequence[int]], names: RankNames
) -> None:
    """`identities` is by rank, and is empty for a rank without a device of its own."""
    for ranks in islands:
        first_user: dict[str, int] = {}
        for rank in (rank for rank in ranks if identities[rank]):
            if (other := first_user.setdefault(identities[rank], rank)) != rank:
                raise UsageError(
                    f"{names.name([other])} and {names.name([rank])} both use the device "
                    f"{identities[rank]}; give each its own with set_device() before creating the "
                    "group, or with device_id="
                )
