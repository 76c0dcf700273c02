"""One adapter a vendor, and the emulated libraries. Importing this loads no library."""

from hetccl.vendors import amd, ascend, cpu, nvidia
from hetccl.vendors.base import Vendor

VENDORS: dict[str, Vendor] = {
    vendor.name: vendor for vendor in (nvidia.VENDOR, amd.VENDOR, ascend.VENDOR)
}
"""The makers of devices."""

CAPABILITIES = {name: vendor.capabilities for name, vendor in VENDORS.items()}
CAPABILITIES["cpu"] = cpu.CAPABILITIES
