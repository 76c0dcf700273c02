"""Tells the other ranks at once that this one cannot create a group, whatever the reason."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator

import psutil

from hetccl.bootstrap.rendezvous import Rendezvous
from hetccl.engine.errors import HetcclError
from hetccl.engine.exhaustion import explaining_system_errors
from hetccl.islands import peer_info

_REPORT_SECONDS = 3.0  # How long a rank that cannot start spends on telling the others.
_creations = itertools.count()


class StartFailures:
    """Reports this rank's failure as its answer in an exchange, which all ranks must reach.

    At the start of a job they may be minutes apart, so there it also leaves a note in the store.
    """

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._is_job_start = next(_creations) == 0

    @contextlib.contextmanager
    def reporting(self, topic: str, patiently: bool = False) -> Iterator[None]:
        """Report any error in preparing for the exchange of that topic.

        Wait `patiently` for that exchange if all ranks are known to be on their way to it.
        """
        rendezvous = self._rendezvous
        try:
            with explaining_system_errors():
                yield
        except BaseException as error:
            entry = peer_info.publish(error)
            with contextlib.suppress(HetcclError):
                if self._is_job_start and not self._note():
                    rank = rendezvous.names.name([rendezvous.rank])
                    rendezvous.leave_note(
                        {"rank": rank, "at": time.time(), "try": _restarts(), **entry}
                    )
                if not patiently or not isinstance(error, Exception):
                    rendezvous = rendezvous.with_timeout(min(rendezvous.timeout, _REPORT_SECONDS))
                rendezvous.gather(topic, entry)
            raise

    def check(self) -> None:
        """Raise if another rank has left a note that it could not start."""
        if self._is_job_start and (note := self._note()):
            raise peer_info.start_failure(str(note["rank"]), note)

    def _note(self) -> dict[str, object] | None:
        """One that is older than this process was left by an earlier job."""
        note = self._rendezvous.read_note()
        is_current = note and note["try"] == _restarts() and note["at"] > _process_start()
        return note if is_current else None


def _restarts() -> str:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "")


def _process_start() -> float:
    """psutil's own sum is up to a second early, since it rounds the time of booting."""
    since_boot = psutil.Process().create_time() - psutil.boot_time()
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot
