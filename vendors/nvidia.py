"""NVIDIA: NCCL on CUDA."""

from hetccl.engine.datatypes import Capabilities
from hetccl.vendors import cuda, loader, nccl
from hetccl.vendors.base import Adapter, Vendor
from hetccl.vendors.builds import TorchBuild
from hetccl.vendors.elementwise import GPU_REDUCTIONS, DeviceElementwise
from hetccl.vendors.emulation import EmulatedElementwise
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


def _load(emulate: bool) -> Adapter:
    library = nccl.Nccl(loader.load("nvidia", emulate, NCCL, nccl.PROTOTYPES))
    runtime = cuda.Cuda(
        loader.load("nvidia", emulate, CUDART, cuda.CUDA_PROTOTYPES),
        loader.load("nvidia", emulate, DRIVER, cuda.DRIVER_PROTOTYPES),
    )
    if emulate:
        return Adapter(runtime, library, EmulatedElementwise("nvidia", GPU_REDUCTIONS))
    TORCH.require()
    return Adapter(runtime, library, DeviceElementwise(TORCH.device_type, runtime.current_device))


VENDOR = Vendor(
    name="nvidia",
    capabilities=Capabilities(nccl.REDUCTIONS, GPU_REDUCTIONS),
    device_type=TORCH.device_type,
    device_count=TORCH.device_count,
    load=_load,
)
