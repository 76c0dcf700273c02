"""`hetccl selftest`: the checks that only real hardware can settle, and their report."""
