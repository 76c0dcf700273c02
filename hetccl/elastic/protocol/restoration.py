"""The rules for putting a view back into a store that has been restarted, or set back."""

from hetccl.elastic.protocol.failure_detector import FailureDetector
from hetccl.elastic.protocol.records import View


def is_behind(stored: View | None, known: View) -> bool:
    """Whether the store has lost a view that it once held."""
    return stored is None or (stored.job == known.job and stored.epoch < known.epoch)


def may_restore(known: View, detector: FailureDetector) -> bool:
    """Whether `known` is the latest view that any process has acted on.

    A later one would have been made by members of this one. So each of those must have been heard
    in the store as it is now, or have been waited for in vain.
    """
    for name, heartbeat in detector.heartbeats.items():
        job, epoch = heartbeat.view or ("", 0)
        knows_later = heartbeat.info.id >= 0 and job == known.job and epoch > known.epoch
        if knows_later and not detector.is_silent(name):
            return False
    names = (info.name for info in known.members)
    return all(detector.is_alive(name) or detector.is_gone(name) for name in names)


def have_diverged(stored: View, known: View) -> bool:
    """Whether the job's history was written twice: once before a restart, and once after it."""
    if stored is known or stored.job != known.job:
        return False
    if stored.epoch == known.epoch:
        return stored != known
    changes = {change.epoch: change for change in stored.history}
    return any(changes.get(change.epoch, change) != change for change in known.history)
