"""AMD: RCCL on HIP. torch calls these devices `cuda` too."""

import contextlib

from hetccl.vendors import loader
from hetccl.vendors.base import DeviceId, PciClass
from hetccl.vendors.builds import TorchBuild
from hetccl.vendors.emulation import Emulator
from hetccl.vendors.gpu import gpu_vendor
from hetccl.vendors.libraries import cuda, sharing
from hetccl.vendors.loader import LibrarySource

_ROCM = ("ROCM_PATH", "/opt/rocm", "lib")
RCCL = LibrarySource(
    "RCCL",
    "HETCCL_RCCL_LIBRARY",
    ("librccl.so.1",),
    linked_by="libtorch_hip.so",
    install_folder=_ROCM,
)
HIP = LibrarySource(
    "HIP",
    "HETCCL_HIP_LIBRARY",
    ("libamdhip64.so.7", "libamdhip64.so.6"),
    linked_by="libtorch_hip.so",
    install_folder=_ROCM,
)
TORCH = TorchBuild("torch", "cuda", "hip", ("/dev/kfd", "/dev/dxg"))


def _load_runtime(emulate: bool) -> tuple[cuda.Hip, sharing.HipSharing]:
    api = loader.load("amd", emulate, HIP, cuda.HIP_PROTOTYPES | sharing.HIP_PROTOTYPES)
    find_pages = Emulator("amd").find_pages if emulate else sharing.same_address
    return cuda.Hip(api), sharing.HipSharing(api, find_pages)


def _xgmi_hive(device: DeviceId) -> str:
    for file in device.sysfs.glob("class/kfd/kfd/topology/nodes/*/properties"):
        with contextlib.suppress(OSError):  # A container may not read those of other jobs' devices.
            facts = dict(line.partition(" ")[::2] for line in file.read_text().splitlines())
            domain = int(facts.get("domain", 0))
            location = int(facts.get("location_id", 0))
            hive = int(facts.get("hive_id", 0))
            # The PCI function is left out, since a device's partitions differ in it.
            bus = location >> 8
            slot = (location >> 3) & 31
            if hive and device.bus_id.lower().startswith(f"{domain:04x}:{bus:02x}:{slot:02x}"):
                return f"xgmi-{hive:x}"
    return ""


VENDOR = gpu_vendor(
    "amd",
    TORCH,
    RCCL,
    _load_runtime,
    pci_vendor=0x1002,
    pci_classes=(PciClass.VGA, PciClass.DISPLAY, PciClass.ACCELERATOR),
    find_domain=_xgmi_hive,
)
