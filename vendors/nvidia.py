"""NVIDIA: NCCL on CUDA."""

from hetccl.vendors import cuda, loader
from hetccl.vendors.builds import TorchBuild
from hetccl.vendors.gpu import gpu_vendor
from hetccl.vendors.loader import Source

NCCL = Source(
    "NCCL",
    "HETCCL_NCCL_LIBRARY",
    ("libnccl.so.2",),
    linked_by="libtorch_cuda.so",
    wheel_folders=("nvidia/nccl/lib",),
)
CUDART = Source(
    "CUDA",
    "HETCCL_CUDART_LIBRARY",
    ("libcudart.so.13", "libcudart.so.12"),
    linked_by="libtorch_cuda.so",
    wheel_folders=("nvidia/cu13/lib", "nvidia/cuda_runtime/lib"),
    install_folder=("CUDA_HOME", "/usr/local/cuda", "lib64"),
)
DRIVER = Source("CUDA driver", "HETCCL_CUDA_DRIVER_LIBRARY", ("libcuda.so.1",))
TORCH = TorchBuild("torch", "cuda", "cuda", ("/dev/nvidiactl", "/dev/dxg"))


def _load_runtime(emulate: bool) -> cuda.Cuda:
    return cuda.Cuda(
        loader.load("nvidia", emulate, CUDART, cuda.CUDA_PROTOTYPES),
        loader.load("nvidia", emulate, DRIVER, cuda.DRIVER_PROTOTYPES),
    )


VENDOR = gpu_vendor("nvidia", TORCH, NCCL, _load_runtime)
