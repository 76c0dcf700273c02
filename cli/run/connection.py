"""The launcher's end of one host's agent, which it reaches through ssh."""

import base64
import contextlib
import json
import queue
import subprocess
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from hetccl.cli.run import wrapper
from hetccl.cli.run.failures import Failure
from hetccl.cli.run.hosts import JobHost
from hetccl.cli.run.output import STDERR, Output
from hetccl.engine.errors import HetcclError, UsageError

_HEARTBEAT_SECONDS = 0.5
_MAX_MESSAGE_BYTES = 1 << 20
_SSH_FAILED = 255


class RankExited(NamedTuple):
    connection: "Connection"
    rank: int
    outcome: Failure


class UnitEnded(NamedTuple):
    """A torchrun, or a rank that had none, has ended. The exits of its ranks came before this."""

    unit: int
    outcome: Failure


class HostLost(NamedTuple):
    connection: "Connection"
    outcome: Failure


class HostBack(NamedTuple):
    connection: "Connection"


Event = RankExited | UnitEnded | HostLost | HostBack
Events = queue.SimpleQueue[Event]


def rank_label(rank: int, host: str) -> str:
    return f"rank {rank} on {host}"


class Connection:
    """Sends requests to an agent, prints its ranks' output, and queues its other events."""

    def __init__(
        self, host: JobHost, command: Sequence[str], output: Output, events: Events
    ) -> None:
        self.host = host
        self.lost: Failure | None = None
        self._output, self._events = output, events
        self._replies: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._is_closed = threading.Event()
        pipe = subprocess.PIPE
        try:  # In a session of its own, Ctrl-C does not end it before the ranks.
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            raise UsageError(f"cannot run {command[0]} for {host.name}: {error.strerror}") from None
        self._error_reader = threading.Thread(target=self._read_errors, daemon=True)
        self._error_reader.start()
        for target in (self._read_messages, self._send_heartbeats):
            threading.Thread(target=target, daemon=True).start()

    def send(self, do: str, **arguments: object) -> None:
        """Send a request for a method of `Agent`. A lost host shows in `reply`, and as an event."""
        self._write(json.dumps({"do": do, **arguments}).encode())

    def reply(self, seconds: float) -> Any:
        """Wait for the reply to the oldest request. An agent starts with one: its release."""
        try:
            reply = {} if self.lost and self._replies.empty() else self._replies.get(True, seconds)
        except queue.Empty:
            raise HetcclError(f"{self.host.name} did not answer within {seconds:g} s") from None
        if "error" in reply:
            raise HetcclError(f"on {self.host.name}, {reply['error']}")
        if "value" not in reply:
            raise HetcclError(self._why_lost())
        return reply["value"]

    def hang_up(self) -> None:
        """The agent then ends all that it has started, and exits."""
        self._is_closed.set()

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self._process.kill()
        self._process.wait()

    def _why_lost(self) -> str:
        assert self.lost
        name, said = self.host.name, self.lost.lines[-1] if self.lost.lines else "no message"
        if self.lost.status == _SSH_FAILED:
            return f"cannot log in to {name} ({said}); `ssh {name}` must work without a password"
        return (
            f"cannot start hetccl on {name} ({said}); install the same hetccl there, and name its "
            "Python with python= in the hostfile, or with --python"
        )

    def _write(self, line: bytes) -> None:
        assert self._process.stdin
        with self._sending, contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(line + b"\n")
            self._process.stdin.flush()

    def _send_heartbeats(self) -> None:
        assert self._process.stdin
        while not self._is_closed.wait(_HEARTBEAT_SECONDS):
            self._write(b"")
        with self._sending, contextlib.suppress(OSError):
            self._process.stdin.close()

    def _read_errors(self) -> None:
        assert self._process.stderr
        with self._process.stderr as errors:
            while line := errors.readline(_MAX_MESSAGE_BYTES):
                self._output.add(self.host.name, STDERR, line)

    def _read_messages(self) -> None:
        assert self._process.stdout
        name = self.host.name
        with self._process.stdout as messages:
            while line := messages.readline(_MAX_MESSAGE_BYTES):
                noise, _, text = line.partition(wrapper.MARK)
                if noise.strip():  # Such as what a login script prints.
                    self._output.add(name, STDERR, noise.rstrip() + b"\n")
                if text.endswith(b"\n"):
                    self._handle(json.loads(text))
        status = self._process.wait()
        self._error_reader.join(1)
        lines = self._output.finish(name)
        self.lost = Failure(f"the connection to {name}", status, lines, False, False, "was lost")
        self._is_closed.set()
        self._replies.put({})
        self._events.put(HostLost(self, self.lost))

    def _handle(self, message: dict[str, Any]) -> None:
        name, event = self.host.name, message["event"]
        if event == "reply":
            self._replies.put(message)
        elif event == "ended":
            lines = [line for line in message["log"].splitlines() if line.strip()]
            outcome = Failure(f"torchrun on {name}", message["status"], lines, is_rank=False)
            self._events.put(UnitEnded(message["unit"], outcome))
        elif event == "output":
            data = base64.b64decode(message["data"])
            self._output.add(rank_label(message["rank"], name), message["stream"], data)
        else:
            label = rank_label(message["rank"], name)
            lines = self._output.finish(label)
            outcome = Failure(label, message["status"], lines, message["was_terminated"])
            self._events.put(RankExited(self, message["rank"], outcome))
