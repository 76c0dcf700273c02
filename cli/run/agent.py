"""Does the launcher's bidding on one host, and ends all that it has started when that goes silent.

It reads one JSON request a line from standard input, where an empty line is a heartbeat. So the
job's token, and the script's arguments, pass through no shell.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

import msgspec
import psutil

from hetccl.cli.run import beacon, facts, wrapper
from hetccl.engine.errors import HetcclError

_PR_SET_CHILD_SUBREAPER = 36
_FIRST_REQUEST_SECONDS = 60.0
_POLL_SECONDS = 0.05
_KILL_SECONDS = 10.0
_LOG_BYTES = 4096
_WRAPPER = [sys.executable, "-I", "-S", wrapper.__file__]


class Agent:
    """Each request names a public method, and has its arguments. Most get one reply."""

    def __init__(self) -> None:
        self._silence, self._grace = _FIRST_REQUEST_SECONDS, 0.0
        self._beacon: beacon.Beacon | None = None
        self._relays: list[threading.Thread] = []
        self._writing = threading.Lock()
        self._requests = b""

    def run(self) -> None:
        # Orphans become this process's children, so that a daemon cannot outlive the job.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _leave)
        self._tell(wrapper.encode("reply", value=facts.release()))
        try:
            for request in self._read_requests():
                try:
                    value = getattr(self, request.pop("do"))(**request)
                except (HetcclError, OSError) as error:
                    self._tell(wrapper.encode("reply", error=str(error)))
                else:
                    if value is not None:
                        self._tell(wrapper.encode("reply", value=value))
        finally:
            for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            self._end_all(self._grace)
            os._exit(0)  # A relay may be stuck on a connection that is lost.

    def inspect(
        self,
        folder: str,
        environment: dict[str, str],
        cluster: str,
        script: tuple[str, str],
        silence: float,
        grace: float,
    ) -> facts.Facts:
        """Take on the job's settings. A host that lacks its folder stays in the home folder."""
        self._silence, self._grace = silence, grace
        with contextlib.suppress(OSError):
            os.chdir(os.path.expanduser(folder))
            os.environ["PWD"] = os.getcwd()
        os.environ.update(environment)
        path = [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
        os.environ["PATH"] = os.pathsep.join(path)
        if cluster and not os.environ.get("HETCCL_CLUSTER"):
            fd = os.memfd_create("hetccl-cluster")
            os.write(fd, cluster.encode())
            os.environ["HETCCL_CLUSTER"] = f"/proc/{os.getpid()}/fd/{fd}"
        return facts.gather(*script)

    def listen(self) -> beacon.Offer:
        self._beacon = beacon.Beacon()
        return self._beacon.offer

    def reach(self, offer: object) -> list[str]:
        return beacon.reached(msgspec.convert(offer, beacon.Offer))

    def free_port(self) -> bool:
        assert self._beacon
        self._beacon.close()
        return True

    def serve_store(self, address: str, port: int) -> bool:
        from hetccl.elastic.store.server import Server

        threading.Thread(target=Server(address, port).serve_forever, daemon=True).start()
        return True

    def start(self, unit: int, torchrun: list[str], command: list[str], ranks: object) -> None:
        """Start torchrun with those options, or with none, a single rank. Its end is an event."""
        spec = {"torchrun": bool(torchrun), "command": command, "ranks": ranks}
        launcher = [sys.executable, "-P", "-m", "torch.distributed.run", *torchrun, "--no-python"]
        log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            process = subprocess.Popen(
                [*launcher, *_WRAPPER] if torchrun else _WRAPPER,
                env=os.environ | {wrapper.SPEC_VARIABLE: json.dumps(spec)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            self._tell(wrapper.encode("ended", unit=unit, status=1, log=str(error)))
            return
        relay = threading.Thread(target=self._relay, args=(unit, process, log), daemon=True)
        self._relays = [*filter(threading.Thread.is_alive, self._relays), relay]
        relay.start()

    def stop(self) -> bool:
        self._end_all(self._grace)
        for relay in self._relays:
            relay.join(_KILL_SECONDS)
        return True

    def _relay(self, unit: int, process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
        assert process.stdout
        with process, log:
            for line in process.stdout:
                self._tell(line)
            status = process.wait()
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
            text = log.read().decode(errors="replace")
        self._tell(wrapper.encode("ended", unit=unit, status=status, log=text))

    def _tell(self, line: bytes) -> None:
        with self._writing, contextlib.suppress(OSError):
            sys.stdout.buffer.write(line)
            sys.stdout.buffer.flush()

    def _read_requests(self) -> Iterator[dict[str, Any]]:
        while self._receive(self._silence):
            while b"\n" in self._requests:
                line, _, self._requests = self._requests.partition(b"\n")
                if line:
                    yield json.loads(line)

    def _receive(self, seconds: float) -> bytes | None:
        """Returns what has come: nothing at the end of the input, and None after `seconds`."""
        if not select.select([0], [], [], seconds)[0]:
            return None
        more = os.read(0, 1 << 16)
        self._requests += more
        return more

    def _end_all(self, grace: float) -> None:
        """Ask the ranks to end, and then kill everything. A request for `kill` ends the wait."""
        deadline, asked = time.monotonic() + grace, set[int]()
        while time.monotonic() < deadline and b'{"do": "kill"}' not in self._requests:
            wrappers = [each for each in _descendants() if _is_wrapper(each)]
            if not wrappers:
                break
            for each in wrappers:
                if each.pid not in asked:
                    asked.add(each.pid)
                    with contextlib.suppress(psutil.Error):
                        each.terminate()
            time.sleep(_POLL_SECONDS)
            self._receive(0)
        deadline = time.monotonic() + _KILL_SECONDS
        while (left := _descendants()) and time.monotonic() < deadline:
            for each in left:
                with contextlib.suppress(psutil.Error):
                    each.kill()
            time.sleep(_POLL_SECONDS / 5)

    def kill(self) -> None:
        self._end_all(0)


def _descendants() -> list[psutil.Process]:
    found = []
    for each in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if each.status() != psutil.STATUS_ZOMBIE:
                found.append(each)
    return found


def _is_wrapper(process: psutil.Process) -> bool:
    try:
        return process.cmdline() == _WRAPPER
    except psutil.Error:
        return False


def _leave(*_: object) -> None:
    raise SystemExit


if __name__ == "__main__":
    Agent().run()
