"""One adapter a vendor, and the emulated libraries."""
