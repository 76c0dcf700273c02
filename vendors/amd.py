"""AMD: RCCL on HIP. torch calls these devices `cuda` too."""

from hetccl.engine.datatypes import Capabilities
from hetccl.vendors import cuda, loader, nccl
from hetccl.vendors.base import Adapter, Vendor
from hetccl.vendors.builds import TorchBuild
from hetccl.vendors.elementwise import GPU_REDUCTIONS, DeviceElementwise
from hetccl.vendors.emulation import EmulatedElementwise
from hetccl.vendors.loader import Source

_ROCM = ("ROCM_PATH", "/opt/rocm", "lib")
RCCL = Source(
    "RCCL",
    "HETCCL_RCCL_LIBRARY",
    ("librccl.so.1",),
    linked_by="libtorch_hip.so",
    install_folder=_ROCM,
)
HIP = Source(
    "HIP",
    "HETCCL_HIP_LIBRARY",
    ("libamdhip64.so.7", "libamdhip64.so.6"),
    linked_by="libtorch_hip.so",
    install_folder=_ROCM,
)
TORCH = TorchBuild("torch", "cuda", "hip", ("/dev/kfd", "/dev/dxg"))


def _load(emulate: bool) -> Adapter:
    library = nccl.Nccl(loader.load("amd", emulate, RCCL, nccl.PROTOTYPES))
    runtime = cuda.Hip(loader.load("amd", emulate, HIP, cuda.HIP_PROTOTYPES))
    if emulate:
        return Adapter(runtime, library, EmulatedElementwise("amd", GPU_REDUCTIONS))
    TORCH.require()
    return Adapter(runtime, library, DeviceElementwise(TORCH.device_type, runtime.current_device))


VENDOR = Vendor(
    name="amd",
    capabilities=Capabilities(nccl.REDUCTIONS, GPU_REDUCTIONS),
    device_type=TORCH.device_type,
    device_count=TORCH.device_count,
    load=_load,
)
