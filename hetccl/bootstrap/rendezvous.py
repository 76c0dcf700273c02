"""Lets the ranks of a new group tell each other things, through a store that may hold stale keys.

Rank 0 publishes a call under a fresh name, collects an answer from each rank, and publishes them
all. A rank accepts only a list that holds its own fresh answer, so nothing that an earlier job left
in the store is ever taken for this one's. Values travel as JSON.

So each rank reads a list that grows with the group, once. What it polls until then does not grow.
"""

import base64
import contextlib
import json
import secrets
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from hetccl.engine.errors import DeadlineError, HetcclError, MismatchError, PeerLostError
from hetccl.engine.failures import RankNames

_CHECK_SECONDS = 0.5
_MAX_LISTED = 64  # Late ranks in a status, and answers that are published as they are.

Gather = Callable[[str, Any], list[Any]]
"""A function like `Rendezvous.gather`."""


class Store(Protocol):
    """The part of `torch.distributed.Store` that hetccl uses."""

    def set(self, key: str, value: str, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...
    def delete_key(self, key: str, /) -> bool: ...


class Rendezvous:
    """One rank's side of the exchanges that create one group. All share one deadline."""

    def __init__(self, store: Store, prefix: str, rank: int, size: int, timeout: float) -> None:
        self._store, self._prefix = store, prefix
        self.rank, self._size = rank, size
        self.timeout = timeout
        self._deadline = time.monotonic() + timeout
        self.on_late_ranks: Callable[[list[int]], None] = lambda late: None
        """Called now and then with the ranks that are late. It can end the wait by raising."""
        self.names = RankNames()
        self._missing = [0]
        self._published: list[str] = []
        self._announced: list[str] = []

    def with_timeout(self, timeout: float) -> "Rendezvous":
        """The same rank's side, with a deadline of its own."""
        return Rendezvous(self._store, self._prefix, self.rank, self._size, timeout)

    def announce(self, topic: str, text: str) -> None:
        """Leave a text for later ranks, which read it with `earlier` before any `gather`."""
        key = f"{self._prefix}/{topic}/{self.rank}"
        self._announced.append(key)
        with self._using_store():
            self._store.set(key, text)

    def earlier(self, topic: str) -> list[str]:
        """What each rank before this one has announced."""
        texts = []
        with self._using_store():
            for rank in range(self.rank):
                key, self._missing = f"{self._prefix}/{topic}/{rank}", [rank]
                for _ in self._polls():
                    if self._store.check([key]):
                        break
                texts.append(self._store.get(key).decode())
        return texts

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except HetcclError:
            raise
        except RuntimeError as error:  # How torch's stores report a lost connection.
            raise PeerLostError(
                f"the store went away while waiting for {self.names.name(self._missing)} to create "
                f"the group: {str(error).splitlines()[0]}"
            ) from error

    def gather(self, topic: str, value: object) -> list[Any]:
        """Every rank's value, by rank."""
        key = f"{self._prefix}/{topic}"
        answer = json.dumps([secrets.token_hex(8), self._size, value])
        with self._using_store():
            answers = self._follow(key, answer) if self.rank else self._lead(key, answer)
            while self._announced:
                self._store.delete_key(self._announced.pop())
        _, sizes, values = zip(*map(json.loads, answers), strict=True)
        for rank, size in enumerate(sizes):
            if size != sizes[0]:
                raise MismatchError(
                    f"rank {rank} expects {size} ranks, but rank 0 expects {sizes[0]}; give every "
                    "rank the same WORLD_SIZE"
                )
        return list(values)

    def leave_note(self, note: object) -> None:
        """Leave a note for all ranks, which may not have come yet. It may outlast the job."""
        with self._using_store():
            self._store.set(f"{self._prefix}/note", json.dumps(note))

    def read_note(self) -> Any:
        key = f"{self._prefix}/note"
        with self._using_store():
            return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def clear_keys(self) -> None:
        """Empty the keys, once every rank has finished. A deleted key would block its readers."""
        for key in self._published:
            self._store.set(key, "{}")

    def _lead(self, key: str, own: str) -> list[str]:
        call, answers = secrets.token_hex(8), {0: own}
        self._published.append(key)
        self._missing = []
        for _ in self._polls():
            for rank in self._missing:
                slot = f"{key}/{call}/{rank}"
                if self._store.check([slot]):
                    answers[rank] = self._store.get(slot).decode()
                    self._store.delete_key(slot)
            missing = [rank for rank in range(self._size) if rank not in answers]
            if not missing:
                break
            if missing != self._missing:
                self._missing = missing
                self._store.set(key, json.dumps({"call": call, "missing": missing[:_MAX_LISTED]}))
        ordered = [answers[rank] for rank in range(self._size)]
        self._store.set(key, json.dumps(_pack(ordered)))
        return ordered

    def _follow(self, key: str, own: str) -> list[str]:
        answered = None
        for _ in self._polls():
            status = json.loads(self._store.get(key)) if self._store.check([key]) else {}
            answers = _unpack(status)
            if own in answers:
                break
            if status.get("call", answered) != answered:
                answered = status["call"]
                self._store.set(f"{key}/{answered}/{self.rank}", own)
            missing = status.get("missing", [self.rank])
            self._missing = [0] if self.rank in missing else missing
        return answers

    def _polls(self) -> Iterator[None]:
        start = checked = time.monotonic()
        while (now := time.monotonic()) < self._deadline:
            yield
            if now > checked + _CHECK_SECONDS:
                checked = now
                self.on_late_ranks(self._missing)
            time.sleep(min(0.1, max(2e-4, (now - start) / 8)))
        self.on_late_ranks(self._missing)
        raise DeadlineError(
            f"{self.names.name(self._missing)} did not create the group within {self.timeout:g} s; "
            "every member must create it, and create its groups in the same order"
            f"{self.names.locate(self._missing)}"
        )


def _pack(answers: list[str]) -> dict[str, object]:
    """A short list stays readable, also to a rank of another version, which can then say so."""
    if len(answers) <= _MAX_LISTED:
        return {"answers": answers}
    return {"packed": base64.b64encode(zlib.compress("\n".join(answers).encode())).decode()}


def _unpack(status: dict[str, Any]) -> list[str]:
    if "packed" in status:
        return zlib.decompress(base64.b64decode(status["packed"])).decode().split("\n")
    return list(status.get("answers", []))
