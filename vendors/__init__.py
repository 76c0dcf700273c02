"""One adapter a vendor, and the emulated libraries. Importing this loads no library."""

from hetccl.vendors import amd, ascend, nvidia
from hetccl.vendors.base import Vendor

VENDORS: dict[str, Vendor] = {
    vendor.name: vendor for vendor in (nvidia.VENDOR, amd.VENDOR, ascend.VENDOR)
}
