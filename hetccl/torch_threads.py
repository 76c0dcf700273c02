"""The threads of one of torch's groups. They only wait, and hand results to torch."""

import queue
import threading
import time
from collections.abc import Callable

from hetccl.engine.errors import DeadlineError

Job = Callable[[], None]


class Completer:
    """Completes futures in order, on a thread of its own, where their callbacks then run."""

    def __init__(self) -> None:
        self.has_callbacks = False
        """Whether the user has chained something to a future since the last `drain`."""
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._in_order: threading.Thread | None = None
        self._threads: set[threading.Thread] = set()
        self._lock = threading.Lock()
        self._stopped = False

    def __call__(self, job: Job) -> None:
        with self._lock:
            # A callback that starts a collective may also wait for its future.
            if not self._stopped and threading.current_thread() is not self._in_order:
                self._in_order = self._in_order or self.spawn(self._serve)
                return self._jobs.put(job)
        job()

    def spawn(self, job: Job) -> threading.Thread:
        """For a job that may end in any order, and so must hold up no other."""

        def run() -> None:
            try:
                job()
            finally:
                self._threads.discard(thread)

        thread = threading.Thread(target=run, name="hetccl-futures", daemon=True)
        self._threads.add(thread)
        thread.start()
        return thread

    def drain(self, seconds: float) -> None:
        """Wait for the futures so far, with their callbacks."""
        if self._in_order in (None, threading.current_thread()):
            return
        self.has_callbacks = False
        self((drained := threading.Event()).set)
        if not drained.wait(seconds):
            raise DeadlineError(
                f"an earlier collective's future, or its callback, still ran after {seconds:g} s"
            )

    def stop(self, seconds: float) -> None:
        with self._lock:
            self._stopped = True
            self._jobs.put(None)
        deadline = time.monotonic() + seconds
        for thread in self._threads - {threading.current_thread()}:
            if thread.is_alive():  # Another thread may be about to start it.
                thread.join(deadline - time.monotonic())

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It holds the tensors.
