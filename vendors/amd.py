"""AMD: RCCL on HIP. torch calls these devices `cuda` too."""

from hetccl.vendors import cuda, loader
from hetccl.vendors.builds import TorchBuild
from hetccl.vendors.gpu import gpu_vendor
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


def _load_runtime(emulate: bool) -> cuda.Hip:
    return cuda.Hip(loader.load("amd", emulate, HIP, cuda.HIP_PROTOTYPES))


VENDOR = gpu_vendor("amd", TORCH, RCCL, _load_runtime)
