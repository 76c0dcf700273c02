"""The thread that merges a fragment with the other islands, while training goes on.

It uses only host memory and host groups, so it never queues behind the device's work or before it.
"""

import contextlib
import functools
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hetccl.elastic.data_plane import DataPlane
from hetccl.elastic.protocol.tasks import Request
from hetccl.elastic.session import Call, LeftOutError
from hetccl.replication.buckets import Bucket, make_buckets
from hetccl.replication.local_steps.outer import OuterOptimizer
from hetccl.replication.members import Members
from hetccl.replication.options import DEFAULT_BUCKET_BYTES

_log = logging.getLogger("hetccl")


class Offer(NamedTuple):
    """What an island says of itself in a round."""

    tokens: float
    """Those that it has trained on since this fragment's last round, or its ranks' steps."""
    speed: float
    """Its steps a second, or 0 if that is not known."""
    is_closing: bool


class Merged(NamedTuple):
    """The outcome of a round."""

    fragment: int
    corrections: Sequence[Tensor]
    """What to add to this rank's rows. Their progress since the round began stays."""
    relative_speed: float
    """This island's speed over the fastest one's."""


class Merger:
    """Runs one task at a time. The outer optimizer is the thread's while it has one."""

    def __init__(self, members: Members, outer: OuterOptimizer, compress: str | None) -> None:
        self._members, self._outer, self._compress = members, outer, compress
        self._tasks = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        threading.Thread(target=self._run, name="hetccl-merger", daemon=True).start()

    def merge(self, rows: Sequence[Tensor], offer: Offer) -> Future[Merged | None]:
        """`rows` are a copy of this rank's rows of the fragment that is due."""
        return self._submit(functools.partial(self._merge, rows, offer))

    def rejoin(self) -> Future[Merged | None]:
        """Fetches the merged weights, after some rank of this island was left out of a round."""
        return self._submit(self._rejoin)

    def close(self) -> None:
        self._tasks.put(None)

    def _submit(self, task: Callable[[], Merged | None]) -> Future[Merged | None]:
        future = Future[Merged | None]()
        self._tasks.put((task, future))
        return future

    def _run(self) -> None:
        while entry := self._tasks.get():
            task, future = entry
            try:
                with torch.no_grad():
                    future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
            del entry, task, future

    def _rejoin(self) -> None:
        if not self._members.is_out_of_step:  # This rank's round stood, and it has yet to hear.
            with contextlib.suppress(LeftOutError):
                self._members.run(Call("rejoining", lambda plane: None, Request(True), False))
        self._members.rejoin()

    def _merge(self, rows: Sequence[Tensor], offer: Offer) -> Merged:
        outer = self._outer
        fragment = outer.fragment
        indices = outer.fragments[fragment]
        weights = [outer.weights[index] for index in indices]
        changes = [own - weight.local for own, weight in zip(rows, weights, strict=True)]

        def body(plane: DataPlane) -> tuple[list[Offer], list[Bucket]]:
            everyone = zip(plane.view.members, plane.control.all_gather_json(offer), strict=True)
            offers = [Offer(*fields) for info, fields in everyone if info.shard == 0]
            tokens = sum(each.tokens for each in offers)
            if not tokens:
                return offers, []
            buckets = make_buckets(weights, range(len(weights)), plane, DEFAULT_BUCKET_BYTES)  # type: ignore[arg-type]
            works = []
            for bucket in buckets:
                bucket.fill(changes, offer.tokens / tokens)
                works += bucket.start_all_reduce(self._compress)
            self._members.finish(works)
            return offers, buckets

        request = Request(boundary=True, early=offer.is_closing or not offer.speed)
        (offers, buckets), _ = self._members.run(
            Call(f"merge {outer.rounds}", body, request, False)
        )
        for bucket in buckets:
            bucket.copy_out(changes)
        if buckets:
            outer.step(indices, changes)
        _log.info("merge %d, of %s tokens", outer.rounds, [each.tokens for each in offers])
        outer.rounds += 1
        are_all_closing = all(each.is_closing for each in offers)
        outer.closing_rounds = outer.closing_rounds + 1 if are_all_closing else 0
        corrections = [weight.local - own for own, weight in zip(rows, weights, strict=True)]
        fastest = max(each.speed for each in offers)
        return Merged(fragment, corrections, offer.speed / fastest if offer.speed else 1.0)
