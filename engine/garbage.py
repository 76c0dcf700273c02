"""Pauses the garbage collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    """Decoding makes many objects and no garbage, and collections would take most of its time."""
    was_enabled = gc.isenabled()
    if was_enabled:  # Otherwise another thread may be about to enable it.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
