"""NVIDIA: NCCL on CUDA."""

from ctypes import addressof, byref, string_at

from hetccl.vendors import loader
from hetccl.vendors.base import DeviceId, PciClass
from hetccl.vendors.builds import TorchBuild
from hetccl.vendors.emulation import Emulator
from hetccl.vendors.gpu import gpu_vendor
from hetccl.vendors.libraries import cuda, sharing
from hetccl.vendors.loader import LibrarySource

NCCL = LibrarySource(
    "NCCL",
    "HETCCL_NCCL_LIBRARY",
    ("libnccl.so.2",),
    linked_by="libtorch_cuda.so",
    wheel_folders=("nvidia/nccl/lib",),
)
CUDART = LibrarySource(
    "CUDA",
    "HETCCL_CUDART_LIBRARY",
    ("libcudart.so.13", "libcudart.so.12"),
    linked_by="libtorch_cuda.so",
    wheel_folders=("nvidia/cu13/lib", "nvidia/cuda_runtime/lib"),
    install_folder=("CUDA_HOME", "/usr/local/cuda", "lib64"),
)
DRIVER = LibrarySource("CUDA driver", "HETCCL_CUDA_DRIVER_LIBRARY", ("libcuda.so.1",))
TORCH = TorchBuild("torch", "cuda", "cuda", ("/dev/nvidiactl", "/dev/dxg"))
_UUID_BYTES = 16


def _load_runtime(emulate: bool) -> tuple[cuda.Cuda, sharing.CudaSharing]:
    api = loader.load("nvidia", emulate, CUDART, cuda.CUDA_PROTOTYPES | sharing.CUDA_PROTOTYPES)
    driver = loader.load(
        "nvidia", emulate, DRIVER, cuda.DRIVER_PROTOTYPES | sharing.DRIVER_PROTOTYPES
    )
    find_pages = Emulator("nvidia").find_pages if emulate else sharing.same_address
    return cuda.Cuda(api, driver), sharing.CudaSharing(api, driver, find_pages)


def _nvlink_clique(device: DeviceId) -> str:
    try:  # A vendor's image may have an older binding of its own, and hetccl added with --no-deps.
        import pynvml

        info = pynvml.c_nvmlGpuFabricInfoV_t()
    except (ImportError, AttributeError):
        return ""
    try:
        pynvml.nvmlInit()
        try:
            handle = pynvml.nvmlDeviceGetHandleByPciBusId(device.bus_id)
            pynvml.nvmlDeviceGetGpuFabricInfoV(handle, byref(info))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return ""
    joined = info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and not info.status
    # Before 13, the binding takes these bytes for text.
    uuid = string_at(addressof(info) + type(info).clusterUuid.offset, _UUID_BYTES)
    return f"nvlink-{uuid.hex()}-{info.cliqueId}" if joined and any(uuid) else ""


VENDOR = gpu_vendor(
    "nvidia",
    TORCH,
    NCCL,
    _load_runtime,
    pci_vendor=0x10DE,
    pci_classes=(PciClass.VGA, PciClass.THREE_D),
    find_domain=_nvlink_clique,
)
