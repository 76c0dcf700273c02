"""Prints the ranks' lines whole and labelled, and keeps the last ones to explain a failure."""

import os
import re
import threading
from collections import defaultdict, deque
from collections.abc import Callable

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")  # A progress bar ends its lines with \r.
_MAX_LINE_BYTES = 1 << 20
_BLOCKED_SECONDS = 1.0
_KEPT_LINES = 200
_KEPT_BYTES = 2000
STDOUT, STDERR = 1, 2


class Output:
    """Any thread may print. One that does waits while the terminal does, and so does its rank."""

    def __init__(self, labelled: tuple[int, ...], on_closed: Callable[[], None]) -> None:
        """Only the `labelled` streams get labels. `on_closed` is called once nobody reads."""
        self._labelled, self._on_closed = labelled, on_closed
        self._lock = threading.Lock()
        self._partial: dict[tuple[str, int], bytes] = defaultdict(bytes)
        self._errors: dict[str, deque[bytes]] = defaultdict(lambda: deque(maxlen=_KEPT_LINES))

    def add(self, label: str, stream: int, data: bytes) -> None:
        with self._lock:
            text = self._partial[label, stream] + data
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            lines, rest = _LINE.findall(text, 0, end), text[end:]
            if len(rest) > _MAX_LINE_BYTES:
                lines, rest = [*lines, rest + b"\n"], b""
            self._partial[label, stream] = rest
            if stream == STDERR:
                self._errors[label].extend(line[:_KEPT_BYTES] for line in lines)
            prefix = f"[{label}] ".encode() if stream in self._labelled else b""
            self._write(stream, b"".join(prefix + line for line in lines))

    def finish(self, label: str) -> list[str]:
        """Print what had no newline yet. Returns the label's last lines of standard error."""
        for stream in (STDOUT, STDERR):
            if self._partial[label, stream]:
                self.add(label, stream, b"\n")
        with self._lock:
            lines = self._errors.pop(label, ())
        return [line.decode(errors="replace").rstrip() for line in lines if line.strip()]

    def say(self, message: str) -> None:
        with self._lock:
            self._write(STDERR, f"hetccl: {message}\n".encode(errors="backslashreplace"))

    def say_if_read(self, message: str) -> None:
        """Like `say`, but it waits only a moment for a terminal or pipe that takes no output."""
        thread = threading.Thread(target=self.say, args=(message,), daemon=True)
        thread.start()
        thread.join(_BLOCKED_SECONDS)

    def _write(self, stream: int, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(stream, data) :]
        except OSError:
            self._on_closed()
