"""Libraries with the vendors' C ABIs that run on the host, and are as strict as the real ones."""

from hetccl.vendors.emulation.elementwise import EmulatedElementwise
from hetccl.vendors.emulation.emulator import Counters, Emulator

__all__ = ["Counters", "EmulatedElementwise", "Emulator"]
