"""A fingerprint is text that all members must have alike, with one fact to a line."""

import hashlib
from collections.abc import Sequence

_MAX_LINES = 2000  # Every member keeps a copy in the store.
_MAX_NAMED = 2


def join(facts: Sequence[str]) -> str:
    lines = [fact.replace("\n", " ") for fact in facts]
    if len(lines) > _MAX_LINES:
        digest = hashlib.sha256("\n".join(lines[_MAX_LINES:]).encode()).hexdigest()[:12]
        lines[_MAX_LINES:] = [f"{len(lines) - _MAX_LINES} more arrays, of shape {digest}"]
    return "\n".join(lines)


def difference(theirs: str, ours: str) -> str:
    """Names the first facts in which they differ, in words that follow "the job has"."""
    their_facts, our_facts = _only_in(theirs, ours), _only_in(ours, theirs)
    if their_facts and our_facts:
        return f"{their_facts}, not {our_facts}"
    if their_facts:
        return f"{their_facts}, which this process lacks"
    return f"not got {our_facts}" if our_facts else "the same arrays in another order"


def _only_in(one: str, other: str) -> str:
    known = set(other.split("\n"))
    return " and ".join([line for line in one.split("\n") if line not in known][:_MAX_NAMED])
