"""Whether a group has failed, and the ways to make it fail."""

import time
from collections.abc import Callable

from hetccl.engine import _native
from hetccl.engine._native import Cause
from hetccl.engine.errors import HetcclError, VendorError
from hetccl.engine.exhaustion import explain_exhaustion
from hetccl.engine.failures import RankNames

_MISMATCH_GRACE_SECONDS = 1.0  # How long a vendor's error waits for a better explanation.


class GroupStatus:
    """A group's timeout and failure, for every part that waits on the group's behalf.

    A group fails as a whole, once and for good. Any thread may use this.
    """

    def __init__(
        self,
        native: _native.Group,
        timeout: float,
        explain: Callable[[], HetcclError],
        names: RankNames,
    ) -> None:
        """`explain` turns the engine's record of the failure into an exception."""
        self._native = native
        self._explain = explain
        self.names = names
        self.timeout = timeout
        self.has_device_fault = False

    @property
    def failed(self) -> bool:
        return self._native.failed

    def name(self, rank: int) -> str:
        """A rank of the group as errors name it, such as "rank 3 on b"."""
        return f"{self.names.name([rank])} on {self.names.hosts[rank]}"

    def set_timeout(self, seconds: float) -> None:
        """Set the timeout of the calls that start from now on."""
        self.timeout = seconds
        self._native.set_timeout(seconds)

    def check(self) -> None:
        """Raise if the group has failed."""
        if self._native.failed:
            raise self._explain()

    def failure(self) -> _native.Failure | None:
        """The engine's record of how the group failed, if it has."""
        return self._native.failure()

    def error(self) -> HetcclError:
        """The exception to raise, for a group that has failed."""
        return self._explain()

    def fail(self, cause: Cause, detail: str) -> None:
        """Fail the group on every rank, unless it has failed already. This does not raise."""
        self._native.fail(cause, detail)

    def fail_with(self, error: BaseException) -> None:
        """Fail the group because of an exception on this rank."""
        if not isinstance(error, VendorError):
            reason = explain_exhaustion(error) or f"{type(error).__name__} {error}".strip()
            self.fail(Cause.aborted, reason)
            return
        # A library also fails when ranks call different collectives. The consistency check is then
        # about to name the odd rank, which tells the user more.
        deadline = time.monotonic() + _MISMATCH_GRACE_SECONDS
        while not self.failed and time.monotonic() < deadline:
            time.sleep(1e-3)
        self.fail(Cause.vendor, str(error))

    def report_device_fault(self, error: VendorError) -> None:
        """Fail the group because its device has stopped."""
        self.fail(Cause.vendor, f"its device has faulted: {error}")
        self.has_device_fault = True
