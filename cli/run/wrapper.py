"""Runs one rank's script, and tells the launcher what it prints and how it ends.

torchrun starts this in place of the script, whose arguments it would change wherever they hold a
`$`. It is run by its path and imports only the standard library, so it starts at once.
"""

import base64
import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import threading
from typing import Any

SPEC_VARIABLE = "HETCCL_RUN_SPEC"
MARK = b"\x01hetccl "
"""It starts each message to the launcher, and so tells those from what a login prints."""
_CHUNK_BYTES = 2048  # A message then fits PIPE_BUF, so the ranks can share one pipe.
_POLL_MILLISECONDS = 100
_MAX_LAST_CHUNKS = 1024
_PR_SET_PDEATHSIG = 1


def encode(event: str, **fields: Any) -> bytes:
    return MARK + json.dumps({"event": event, **fields}).encode() + b"\n"


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class _Rank:
    """The script's process, which leads a process group of its own."""

    def __init__(self, spec: dict[str, Any]) -> None:
        own = spec["ranks"][int(os.environ.get("LOCAL_RANK", 0)) if spec["torchrun"] else 0]
        self._number = own["rank"]
        self._was_terminated = self._has_signalled_children = False
        self._process: subprocess.Popen[bytes] | None = None
        signal.signal(signal.SIGTERM, self._terminate)
        self._command, self._environment = spec["command"], os.environ | own["environment"]

    def run(self) -> int:
        self._process = process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            process_group=0,
            preexec_fn=_die_with_parent,
        )
        if self._was_terminated:
            process.terminate()
        assert process.stdout and process.stderr
        streams = {process.stdout.fileno(): 1, process.stderr.fileno(): 2}
        pipes = select.poll()
        pipes.register(1, 0)  # This reports an error once the agent has gone.
        for fd in streams:
            pipes.register(fd, select.POLLIN)
        waiter = threading.Thread(target=self._wait, args=(process,), daemon=True)
        waiter.start()
        try:
            while waiter.is_alive():
                self._relay(pipes, streams, _POLL_MILLISECONDS if streams else 1)
            # Whoever has sent SIGTERM ends this wait, with SIGKILL.
            while self._has_signalled_children and streams:
                self._relay(pipes, streams, _POLL_MILLISECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for _ in range(_MAX_LAST_CHUNKS):  # A daemon that it has started could print for ever.
            if not self._relay(pipes, streams, 0):
                break
        status = process.returncode
        self._tell("exited", status=status, was_terminated=self._was_terminated)
        if self._was_terminated:  # A failure would make torchrun cut the others' grace short.
            return 0
        return 128 - status if status < 0 else status

    def _wait(self, process: "subprocess.Popen[bytes]") -> None:
        """This has a thread of its own, since relaying blocks while nobody reads the output."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        process.wait()
        if self._was_terminated:  # A shell dies of SIGTERM without passing it on.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
                self._has_signalled_children = True

    def _relay(self, pipes: select.poll, streams: dict[int, int], milliseconds: int) -> bool:
        ready = pipes.poll(milliseconds)
        for fd, _ in ready:
            if fd == 1:
                raise BrokenPipeError
            if data := os.read(fd, _CHUNK_BYTES):
                self._tell("output", stream=streams[fd], data=base64.b64encode(data).decode())
            else:
                pipes.unregister(fd)
                del streams[fd]
        return bool(ready)

    def _tell(self, event: str, **fields: Any) -> None:
        os.write(1, encode(event, rank=self._number, **fields))

    def _terminate(self, *_: object) -> None:
        """The agent and torchrun may both send it, and a script may take a second one to mean
        that it should not save its state."""
        is_first, self._was_terminated = not self._was_terminated, True
        if is_first and self._process:
            self._process.terminate()


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        sys.exit(_Rank(json.loads(os.environ.pop(SPEC_VARIABLE))).run())
    sys.exit(1)
