"""Picks the failure that caused the others, and says it in one line."""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")  # torch puts it before each line of a traceback.
_TRACEBACK = "Traceback (most recent call last):"
# What a rank says when it has only noticed that another is gone, in hetccl, torch or Gloo.
_ECHO = re.compile(
    r"PeerLostError|died or was cut off|aborted the group|has closed the group|could not start:"
    r"|DistNetworkError|DistStoreError|Connection (closed|reset) by (remote )?peer"
)


class Failure(NamedTuple):
    """How a rank, a torchrun or a connection has ended."""

    who: str
    status: int
    """The exit status, or minus the signal that ended it."""
    lines: Sequence[str] = ()
    """The end of its standard error."""
    was_terminated: bool = False
    """Whether the launcher or torchrun had asked it to end."""
    is_rank: bool = True
    verb: str = ""
    """What happened to it, where the status does not say."""

    @property
    def exit_status(self) -> int:
        if self.verb or not self.status:
            return 1
        return 128 - self.status if self.status < 0 else self.status

    @property
    def exception(self) -> str:
        """The first line of the last exception that Python has printed, if it can be the cause."""
        lines = [_RANK_PREFIX.sub("", line) for line in self.lines]
        # Python exits with 1 after an exception, unless a signal comes first.
        if _TRACEBACK not in lines or 1 < self.status < 128:
            return ""
        start = len(lines) - lines[::-1].index(_TRACEBACK)
        return next((line for line in lines[start:] if line and not line.startswith(" ")), "")

    def __str__(self) -> str:
        last = self.exception or (self.lines[-1] if self.lines else "")
        if self.verb:
            what = self.verb
        elif self.status >= 0 or (self.was_terminated and self.exception):
            what = "failed" if self.exception else f"exited with status {self.status}"
        elif self.status == -signal.SIGKILL:
            return f"{self.who} was killed by SIGKILL; its host may have run out of memory"
        else:
            what = f"was killed by {_signal_name(-self.status)}"
        return f"{self.who} {what}: {last}" if last else f"{self.who} {what}"


def first_cause(failures: Sequence[Failure]) -> Failure:
    """The earliest that failed by itself. A rank that raises is often not the first to exit."""

    def distance_from_cause(failure: Failure) -> int:
        if not failure.is_rank:  # torchrun fails whenever a rank does.
            return 0 if failure.verb else 3
        is_echo = bool(_ECHO.search(failure.exception or "".join(failure.lines[-1:])))
        if failure.was_terminated:  # It may have printed an exception that it had handled.
            return 1 if failure.exception and not is_echo else 4
        return 2 if is_echo and failure.status >= 0 else 0

    return min(failures, key=distance_from_cause)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
