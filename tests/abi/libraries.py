"""Each vendor's library: the adapter's tables that describe it, and the witness that knows."""

from collections.abc import Callable
from typing import NamedTuple

from comparison import Claims, differences
from hip_header import hip_header
from probe import Header
from witnesses import fetched

from hetccl.vendors.base import Direction
from hetccl.vendors.libraries import acl, cuda, hccl, nccl, sharing


class Library(NamedTuple):
    claims: Claims
    header: Callable[[list[str]], Header]
    unwitnessed: tuple[str, ...] = ()
    """Names that the witness lacks. docs/development/testing.md lists them."""

    def differences(self):
        return differences(self.claims, self.header(self.claims.names()))


def _including(files, *folders):
    text = "".join(f"#include <{file}>\n" for file in files)
    return lambda names: Header(text, tuple(fetched("headers") / folder for folder in folders))


def _directions(to_device, to_host, on_device):
    names = {"TO_DEVICE": to_device, "TO_HOST": to_host, "ON_DEVICE": on_device}
    return {names[direction.name]: direction.value for direction in Direction}


def _copy_kinds(prefix):
    kinds = ("HostToDevice", "DeviceToHost", "DeviceToDevice")
    return _directions(*(f"{prefix}Memcpy{kind}" for kind in kinds))


def _hccl_type(dtype):
    return "HCCL_DATA_TYPE_" + dtype.name.upper().replace("FLOAT", "FP")


_NCCL = Claims(
    nccl.PROTOTYPES,
    nccl.CONSTANTS
    | {f"nccl{dtype.name.capitalize()}": code for dtype, code in nccl.TYPES.items()}
    | {f"nccl{op.value.capitalize()}": code for op, code in nccl.OPS.items()},
    {"ncclUniqueId": nccl.UniqueId, "ncclConfig_t": nccl.Config},
    prefixes=("ncclConfig_t",),
)
_CUDA = Claims(
    cuda.CUDA_PROTOTYPES
    | cuda.DRIVER_PROTOTYPES
    | sharing.CUDA_PROTOTYPES
    | sharing.DRIVER_PROTOTYPES,
    cuda.CUDA_CONSTANTS | sharing.CUDA_CONSTANTS | _copy_kinds("cuda"),
    {"cudaIpcMemHandle_t": sharing.IpcHandle},
)
_HIP = Claims(
    cuda.HIP_PROTOTYPES | sharing.HIP_PROTOTYPES,
    cuda.HIP_CONSTANTS | sharing.HIP_CONSTANTS | _copy_kinds("hip"),
    {"hipIpcMemHandle_t": sharing.IpcHandle},
)
_HCCL = Claims(
    hccl.PROTOTYPES,
    hccl.CONSTANTS
    | {_hccl_type(dtype): code for dtype, code in hccl.TYPES.items()}
    | {f"HCCL_REDUCE_{op.name}": code for op, code in hccl.OPS.items()},
    {"HcclRootInfo": hccl.RootInfo, "HcclSendRecvItem": hccl.SendRecvItem},
)
_ACL_COPIES = ("HOST_TO_DEVICE", "DEVICE_TO_HOST", "DEVICE_TO_DEVICE")
_ACL = Claims(
    acl.PROTOTYPES, acl.CONSTANTS | _directions(*(f"ACL_MEMCPY_{k}" for k in _ACL_COPIES)), {}
)

_TOOLKIT = "nvidia/cu13/include"
_CANN = ("torch_npu/include", "torch_npu/include/third_party/acl/inc")
LIBRARIES = {
    "NCCL": Library(_NCCL, _including(["nccl.h"], "nvidia/nccl/include", _TOOLKIT)),
    "CUDA": Library(_CUDA, _including(["cuda_runtime_api.h", "cuda.h"], _TOOLKIT)),
    "RCCL": Library(_NCCL, hip_header, unwitnessed=("NCCL_API_MAGIC",)),
    "HIP": Library(_HIP, hip_header, unwitnessed=("hipDeviceMallocUncached",)),
    "HCCL": Library(_HCCL, _including(["third_party/hccl/inc/hccl/hccl.h"], *_CANN)),
    "AscendCL": Library(_ACL, _including(["acl/acl.h"], *_CANN)),
}
