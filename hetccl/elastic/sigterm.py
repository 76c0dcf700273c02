"""Turns SIGTERM into a request to leave the job, unless the program handles it itself."""

import os
import signal
import threading
from collections.abc import Callable


class SigtermHandler:
    """Calls `on_signal` while `is_wanted()`. Otherwise, and in a forked child, SIGTERM kills."""

    def __init__(self, on_signal: Callable[[], None], is_wanted: Callable[[], bool]) -> None:
        self._on_signal, self._is_wanted, self._pid = on_signal, is_wanted, os.getpid()
        self._wakeup_fd: int | None = None
        self._is_closed = False
        self._was_heard = False
        """Whether the thread has acted on a signal, for which Python has yet to call `_handle`."""
        if _is_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)

    def listen_on_a_thread(self) -> None:
        """Hear the signal even while the main thread runs no Python, as in a device's backward."""
        if not self._is_installed():
            return
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        if previous == -1:
            self._wakeup_fd = writer
            os.register_at_fork(after_in_child=self._stop_listening)
        else:  # It is an event loop's.
            signal.set_wakeup_fd(previous)
            os.close(writer)
        threading.Thread(
            target=self._listen, args=(reader,), name="hetccl-term", daemon=True
        ).start()

    def close(self) -> None:
        self._is_closed = True
        if self._is_installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if _is_main_thread():
            self._stop_listening()

    def _is_installed(self) -> bool:
        return _is_main_thread() and signal.getsignal(signal.SIGTERM) == self._handle

    def _handle(self, number: int, _: object) -> None:
        was_heard, self._was_heard = self._was_heard, False
        if os.getpid() == self._pid and (was_heard or (self._is_wanted() and not self._is_closed)):
            _forgive_dead_workers()
            self._on_signal()
            return
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _listen(self, reader: int) -> None:
        while numbers := os.read(reader, 64):
            if signal.SIGTERM in numbers:
                self._was_heard = True
                self._on_signal()
        os.close(reader)

    def _stop_listening(self) -> None:
        writer, self._wakeup_fd = self._wakeup_fd, None
        if writer is not None:
            if (current := signal.set_wakeup_fd(-1)) != writer:
                signal.set_wakeup_fd(current)
            os.close(writer)


def _forgive_dead_workers() -> None:
    """The signal may also end a DataLoader's workers. torch would then raise at any line, even
    while a checkpoint is being saved. Now it raises only when the next batch is missed."""
    if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
        signal.signal(signal.SIGCHLD, lambda number, frame: None)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
