"""Carries the vendor's communicators from view to view, and starts only those that changed."""

import functools
import hashlib
import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hetccl.bootstrap.connect import connect_vendor_comms, missing_vendor_comms, new_unique_id
from hetccl.core.group import Group
from hetccl.device import Device
from hetccl.device.vendor_comms import OwnedComm, Ranks, release_together
from hetccl.elastic.view_communicator import ViewCommunicator


class _History(NamedTuple):
    """The members of a communicator can go on using it only if this is equal on all of them."""

    origin: str
    """A digest of its unique id."""
    launches: int


class _Needed(NamedTuple):
    """A communicator that one of the view's groups needs."""

    key: str
    names: list[str]


class CommunicatorCache:
    """Starting NCCL takes seconds, so an island that lost no member keeps its communicator.

    Ranks change from view to view, so a communicator is known here by its members' names.
    """

    def __init__(self, device: Device | None) -> None:
        self.opened = 0
        self.seconds = 0.0
        """The time spent in the vendor's initialisation."""
        self._device = device
        self._needed: dict[Group, dict[Ranks, _Needed]] = {}
        self._histories: dict[str, _History] = {}
        self._spare: dict[str, OwnedComm] = {}

    def detach_from_view(self) -> None:
        """Keep the last view's communicators that are sound. Call it before closing its groups."""
        for group, needed in self._needed.items():
            comms = group.vendor_comms
            if comms is None:
                continue
            for ranks, owned in comms.detach().items():
                key = needed[ranks].key
                origin, launches = self._histories[key]
                self._histories[key] = _History(origin, launches + comms.launches)
                self._spare[key] = owned
        self._needed = {}
        self._histories = {key: self._histories[key] for key in self._spare}

    def offer(self, groups: Sequence[tuple[Group, Sequence[str]]]) -> str:
        """Begin a new view, with these groups and their members' names.

        Returns what the other members must know of the spare communicators.
        """
        uses = Counter[str]()  # The same members may need a communicator in each of two groups.
        for group, names in groups:
            self._needed[group] = {}
            for ranks in missing_vendor_comms(group):
                own_names = [names[rank] for rank in ranks]
                digest = _digest(" ".join(own_names))
                uses[digest] += 1
                self._needed[group][ranks] = _Needed(f"{digest}{uses[digest]}", own_names)
        return json.dumps(self._histories)

    def connect(self, comms: Sequence[ViewCommunicator], offers: Mapping[str, str]) -> None:
        """Reuse a communicator if all its members offer it alike, and start the others."""
        for group, needed in self._needed.items():
            for ranks, (key, names) in needed.items():
                assert group.vendor_comms is not None
                histories = [json.loads(offers[name]).get(key) for name in names]
                if histories[0] and all(history == histories[0] for history in histories):
                    group.vendor_comms.adopt(ranks, self._spare.pop(key))
        self.close()
        for comm in comms:
            if missing_vendor_comms(comm.group):
                self._start_missing(comm)

    def close(self) -> None:
        """Free the communicators that no view is using."""
        spare, self._spare = self._spare, {}
        if spare and self._device:
            release_together(self._device, [owned.comm.close for owned in spare.values()])

    def _start_missing(self, comm: ViewCommunicator) -> None:
        missing, start = missing_vendor_comms(comm.group), time.monotonic()
        try:
            connect_vendor_comms(comm.group, functools.partial(self._exchange_unique_id, comm))
        finally:
            self.opened += len(missing) - len(missing_vendor_comms(comm.group))
            self.seconds += time.monotonic() - start

    def _exchange_unique_id(self, comm: ViewCommunicator, ranks: Ranks) -> str:
        if comm.rank == ranks[0]:
            unique_id = new_unique_id(comm.group)
            for rank in ranks[1:]:
                comm.send_json(unique_id, rank)
        else:
            unique_id = comm.recv_json(ranks[0])
        self._histories[self._needed[comm.group][ranks].key] = _History(_digest(unique_id), 0)
        return unique_id


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
