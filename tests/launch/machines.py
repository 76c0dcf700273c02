"""Two machines and a login node, each with its own name, home folder and network."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from harness import programs
from harness.switch import HUB, address
from support.jobs import DEADLINE

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
NAMES = ("nv01", "amd01")  # The first sorts last.
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


class Machines:
    def __init__(self, network, folder):
        self.network, self.folder = network, folder
        self.hosts = {"login": network.hub, **dict(zip(NAMES, network.hosts, strict=True))}
        addresses = {"login": HUB, **{name: address(at) for at, name in enumerate(NAMES)}}
        lines = [f"{ip} {name}\n" for name, ip in {"localhost": "127.0.0.1", **addresses}.items()]
        (folder / "hosts").write_text("".join(lines))
        for name in self.hosts:
            self.home(name).mkdir()
            for env in ("env", "nvidia/env", "amd/env"):
                (self.home(name) / env).parent.mkdir(exist_ok=True)
                (self.home(name) / env).symlink_to(sys.prefix)
        self.settings = {"OMP_NUM_THREADS": "1", "PATH": f"{BIN}:{os.environ['PATH']}"}
        self._daemons = contextlib.ExitStack()

    def home(self, name):
        return self.folder / name

    def start(self, name, command, settings=(), **options):
        """Starts a program on a machine, where only these three names resolve."""
        enter = 'mount --bind "$0" /etc/hosts && hostname "$1" && shift && exec "$@"'
        prefix = ["ip", "netns", "exec", self.hosts[name].name, "unshare", "--uts", "sh", "-c"]
        command = [*prefix, enter, self.folder / "hosts", name, *map(str, command)]
        own = {"HOME": str(self.home(name)), **self.settings, **dict(settings)}
        return programs.start(command, own, **options)

    def run(self, command, settings=(), on="login", **options):
        process = self.start(on, command, settings, **PIPES, **options)
        return programs.finish([process], DEADLINE)[0]

    def daemon(self, name, command, settings=()):
        log = self._daemons.enter_context((self.home(name) / "daemons.log").open("a"))
        self._daemons.enter_context(self.start(name, command, settings, stdout=log, stderr=log))

    def pids(self, name):
        listed = subprocess.check_output(["ip", "netns", "pids", self.hosts[name].name], timeout=30)
        return set(map(int, listed.split()))

    def close(self):
        """Every process in these namespaces was started by the tests."""
        for name in self.hosts:
            for pid in self.pids(name):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self._daemons.close()


def code_blocks(page, heading):
    """The shell commands in one section of a page of the docs."""
    text = (ROOT / "docs" / page).read_text()
    section = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [
        textwrap.dedent(block) for block in re.findall(r"```sh\n(.*?) *```", section, re.DOTALL)
    ]
