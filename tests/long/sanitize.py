"""Builds hetccl with a sanitizer, outside this environment, and runs pytest on that build.

    python tests/long/sanitize.py address|thread PYTEST_ARGUMENT...

Ranks are killed when their test ends, and some are meant to die, so their exit status shows
nothing. Every process writes its reports into one folder instead, and any report fails the run.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMMON_FLAGS = "-O1 -g1 -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS"
FLAGS = {
    "address": "-fsanitize=address,undefined -fno-sanitize-recover=all",
    "thread": "-fsanitize=thread",
}
RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}


def build(sanitizer):
    """The Python of an environment that borrows every package but hetccl from this one."""
    home = ROOT / "build" / sanitizer
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    settings = {
        "build-dir": home / "cmake",
        "cmake.build-type": "None",
        "cmake.define.CMAKE_CXX_FLAGS": f"{COMMON_FLAGS} {FLAGS[sanitizer]}",
        "cmake.define.HETCCL_RDMA": "OFF",  # It needs a NIC here. The fuzzer has a stand-in.
        "install.strip": "false",
    }
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", site]
    options = (f"--config-settings={name}={value}" for name, value in settings.items())
    command = [*install, "--no-build-isolation", "--no-deps", *options, ROOT]
    # Never with -Werror, since instrumented code draws false warnings.
    subprocess.run(
        command, env=os.environ | {"SKBUILD_CMAKE_DEFINE": "HETCCL_WERROR=OFF"}, check=True
    )
    return home / "bin" / "python"


def library(name):
    command = [os.environ.get("CXX", "c++"), f"-print-file-name={name}"]
    return subprocess.check_output(command, text=True).strip()


def environment(sanitizer, reports):
    common = f"log_path={reports}/report handle_abort=1"
    return os.environ | {
        # Python is not linked to the C++ library, without which the runtime cannot see a throw.
        "LD_PRELOAD": f"{library(RUNTIMES[sanitizer])} {library('libstdc++.so')}",
        # Python never frees some of its memory. The soak looks for leaks.
        "ASAN_OPTIONS": f"{common} detect_leaks=0 quarantine_size_mb=16",
        # Beside ASan, gcc's UBSan writes only to stderr. So it aborts, and ASan reports that.
        "UBSAN_OPTIONS": f"log_path={reports}/report abort_on_error=1",
        "TSAN_OPTIONS": f"{common} suppressions={ROOT}/tests/long/thread.supp",
        "OMP_NUM_THREADS": "1",  # So that ranks are forked from a process with one thread.
    }


def main(sanitizer, *arguments):
    pytest = [build(sanitizer), "-P", "-m", "pytest", "-p", "no:faulthandler", *arguments]
    with tempfile.TemporaryDirectory() as folder:
        status = subprocess.run(pytest, env=environment(sanitizer, folder), cwd=ROOT).returncode
        reports = [path.read_text() for path in Path(folder).iterdir()]
    print(*reports, f"{sanitizer} sanitizer: {len(reports)} processes reported", sep="\n")
    return status or bool(reports)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
