"""Turns the engine's record of a failure into an exception."""

from collections.abc import Sequence
from typing import NamedTuple

from hetccl.engine._native import Cause, Failure
from hetccl.engine.errors import (
    DeadlineError,
    HetcclError,
    MismatchError,
    PeerLostError,
    VendorError,
)

_MAX_NAMED = 8


def name_ranks(ranks: Sequence[int], count: int = 0) -> str:
    """Return "rank 2", or "ranks 0, 1 and 14 more" when `ranks` is a sample of `count`."""
    named = sorted(ranks)[:_MAX_NAMED]
    count = max(count, len(ranks))
    more = f" and {count - len(named)} more" if count > len(named) else ""
    noun = "ranks" if count > 1 else "rank"
    return f"{noun} {', '.join(map(str, named))}{more}"


class RankNames(NamedTuple):
    """Names a group's ranks as its user knows them: by their ranks in the job, and their hosts."""

    job_ranks: Sequence[int] = ()
    """By rank in the group. It is empty if they are the same."""
    hosts: Sequence[str] = ()
    """By rank in the group. It is empty while they are not known."""

    def name(self, ranks: Sequence[int], count: int = 0) -> str:
        known = self.job_ranks
        return name_ranks([known[rank] if rank < len(known) else rank for rank in ranks], count)

    def locate(self, ranks: Sequence[int]) -> str:
        """Return text like " (rank 3 is on b; ranks 0, 1 are on a)", to end a message with."""
        by_host: dict[str, list[int]] = {}
        for rank in list(dict.fromkeys(ranks))[:_MAX_NAMED]:
            if rank < len(self.hosts):
                by_host.setdefault(self.hosts[rank], []).append(rank)
        places = [
            f"{self.name(there)} {'are' if there[1:] else 'is'} on {host}"
            for host, there in by_host.items()
        ]
        return f" ({'; '.join(places)})" if places else ""


def explain(failure: Failure, names: RankNames) -> HetcclError:
    error = _describe(failure, names)
    if failure.cause is Cause.mismatch:
        _, _, named = min(failure.callers, key=_minority_first, default=(b"", 0, []))
    elif failure.cause in (Cause.deadline, Cause.left) and failure.suspects:
        named = failure.suspects
    else:
        named = [*failure.suspects, failure.reporter]
    return type(error)(f"{error}{names.locate(named)}")


def _describe(failure: Failure, names: RankNames) -> HetcclError:
    reporter = names.name([failure.reporter])
    suspects = names.name(failure.suspects)
    call = _text(failure.signature)
    detail = _text(failure.detail)
    reason = f": {detail}" if detail else ""
    during = f" in {call}" if call else ""
    match failure.cause:
        case Cause.mismatch:
            callers = sorted(failure.callers, key=_minority_first)
            said = [f"{names.name(ranks, n)} called {_text(text)}" for text, n, ranks in callers]
            return MismatchError(
                f"{' but '.join(said)}; every rank must call the same collectives in the same order"
            )
        case Cause.claim if failure.offered == failure.expected:
            return MismatchError(f"{suspects} sends another type than {reporter} expects{during}")
        case Cause.claim:
            return MismatchError(
                f"{suspects} sends {failure.offered} bytes to {reporter}, "
                f"which expects {failure.expected}{during}"
            )
        case Cause.deadline if failure.suspects:
            return DeadlineError(
                f"timed out waiting for {suspects}{during}; raise the timeout if it is slow, "
                "or check that all ranks make the same calls in one order"
            )
        case Cause.deadline:
            detail = detail or "waiting for its device, or for scratch memory"
            return DeadlineError(f"{reporter} timed out {detail}{during}")
        case Cause.died:
            return PeerLostError(
                f"{suspects} died or was cut off, as {reporter} found{during}{reason}"
            )
        case Cause.left:
            return PeerLostError(f"{suspects} has closed the group, and is missed{during}")
        case Cause.aborted:
            return PeerLostError(f"{reporter} aborted the group{during}{reason}")
        case Cause.vendor:
            return VendorError(f"{reporter}: {detail}")


def _minority_first(callers: tuple[bytes, int, list[int]]) -> tuple[int, int]:
    _, count, ranks = callers
    return count, -min(ranks, default=0)


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")
