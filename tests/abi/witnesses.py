"""Where `make test-abi` puts the vendors' packages."""

import importlib
import os
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2] / "build" / "witnesses"
COMPILER = os.environ.get("CXX", "c++")


def fetched(kind):
    """The folder of the packages in `headers.txt` or `bindings.txt`."""
    assert (_ROOT / kind / "fetched").exists(), f"the {kind} are missing; run `make test-abi`"
    return _ROOT / kind


def import_binding(module):
    if (folder := str(fetched("bindings"))) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(module)
