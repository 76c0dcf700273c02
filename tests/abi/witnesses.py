"""Where `make test-abi` puts the vendors' packages, and how their bindings reach the emulation."""

import ctypes
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from hetccl.vendors.emulation import Emulator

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


def _emulated_library(vendor):
    Emulator(vendor)
    paths = (mapping.path for mapping in psutil.Process().memory_maps())
    return next(path for path in paths if path.endswith(f"libhetccl_emulated_{vendor}.so"))


def emulated_cupy_nccl():
    """CuPy's NCCL module, linked with the emulation for the rest of this process's life.

    An empty library with NCCL's soname leads there. Were the soname the emulation's own, a CUDA
    build of torch that was imported after it would take it for NCCL.
    """
    with tempfile.TemporaryDirectory() as folder:
        alias = f"{folder}/libnccl.so.2"
        options = ["-shared", "-Wl,-soname,libnccl.so.2", "-Wl,--no-as-needed"]
        subprocess.run([COMPILER, *options, _emulated_library("nvidia"), "-o", alias], check=True)
        ctypes.CDLL(alias)
    return import_binding("cupy.cuda.nccl")


def emulated_hip_python():
    """hip-python's HIP and RCCL modules, bound to the emulation in the same way."""
    hip, rccl = import_binding("rocm.bindings.hip"), import_binding("rocm.bindings.rccl")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ROCM_PATH"] = folder
        Path(folder, "lib").mkdir()
        for file in ("libamdhip64.so", "librccl.so"):
            Path(folder, "lib", file).symlink_to(_emulated_library("amd"))
        # Each module opens its library on first use, and only the emulation has this symbol.
        assert hip.has_symbol("emuLastError")
        assert rccl.has_symbol("emuLastError")
    return hip, rccl
