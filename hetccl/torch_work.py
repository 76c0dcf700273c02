"""hetccl's work as torch's, with the futures that DDP chains on."""

import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from hetccl.arrays import Handover
from hetccl.work import Work


class Completer:
    """Completes futures in order, on a thread of its own, where their callbacks then run."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def run(self, job: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:
            return job()  # A callback that starts a collective may also wait for its future.
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name="hetccl-futures", daemon=True
                )
                self._thread.start()
            self._jobs.put(job)

    def stop(self, seconds: float) -> None:
        with self._lock:
            thread = self._thread
            self._jobs.put(None)
        if thread is not None and thread is not threading.current_thread():
            thread.join(seconds)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It holds the tensors.


class TorchWork(dist.Work):
    def __init__(
        self,
        completer: Completer,
        works: Sequence[Work],
        outputs: list[torch.Tensor],
        finish: Callable[[], object] | None = None,
        source: int = -1,
    ) -> None:
        """`finish` hands the results out, once, after the first wait."""
        super().__init__()
        self._completer, self._works, self._outputs = completer, works, outputs
        self._finish = Handover(finish, outputs[0].device) if finish and outputs else None
        self._source = source
        self._future: Future[Any] | None = None

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        for work in self._works:
            # As with NCCL, a timeout makes the host wait.
            work.synchronize(timeout.total_seconds()) if timeout else work.wait()
        if self._finish is not None:
            self._finish()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if done := all(work.done() for work in self._works):
            self.exception()  # A caller that polls may never wait, and still needs the results.
        return done

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Any:
        try:
            if all(work.done() for work in self._works):
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def _source_rank(self) -> int:
        return self._source

    def get_future(self) -> Future[Any]:
        if self._future is None:
            devices = list({tensor.device for tensor in self._outputs if not tensor.is_cpu})
            inner: Future[Any] = Future(devices=[*devices])
            # DDP crashes on a future that was given an exception, but not if a callback raised it.
            self._future = inner.then(lambda done: done.value())
            if devices:
                self._resolve_on_device(inner, devices[0])
            else:
                self._completer.run(lambda: self._resolve(inner))
        return self._future

    def _resolve(self, future: Future[Any]) -> None:
        try:
            self.wait()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(self._outputs)

    def _resolve_on_device(self, future: Future[Any], device: torch.device) -> None:
        """The future records where a stream is. The caller's must not wait for the result yet."""
        module = getattr(torch, device.type)
        side = module.Stream(device)  # From torch's pool, which exists by the time a group does.
        side.wait_stream(module.current_stream(device))
        with module.stream(side):
            self._resolve(future)
