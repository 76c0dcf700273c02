"""The job's records in a store: as JSON, with their versions, and signed with HETCCL_TOKEN."""

import contextlib
import hmac
import json
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import msgspec

from hetccl.border.handshake import PROTOCOL, make_key
from hetccl.elastic.protocol.records import (
    FORMAT,
    Heartbeat,
    View,
)
from hetccl.elastic.store.client import StoreClient
from hetccl.engine.errors import MismatchError


class _Details(NamedTuple):
    """The large part of a heartbeat, which changes only with the view, and so is stored apart."""

    name: str
    fingerprint: str
    island: str
    peer_info: str


_Record = TypeVar("_Record", View, Heartbeat, _Details)
# These keys, and the name that the signing key is made from, are stored formats.
_VIEW, _HEARTBEATS, _DETAILS = "view", "notes/", "details/"
_KEY_NAME = "ledger"
_VERSION = f"{PROTOCOL}.{FORMAT}"
_READABLE_FORMATS = (b"1", b"2", b"3", b"4")
_PLAIN_FORMATS = (b"1", b"2")
_MAX_RECORD_BYTES = 64 << 20
_ELSEWHERE = "for a job of its own, end the store's URL in /ANOTHER-NAME"
_MAX_DELETED = 60  # Each has two keys, and etcd allows 128 operations in a transaction.


class MembershipStore:
    """Reads the job's view and heartbeats, publishes this process's, and proposes new views."""

    def __init__(self, store: StoreClient, token: str, read_only: bool = False) -> None:
        """A reader that is `read_only` never joins the job, so its protocol does not matter."""
        self._store, self._key, self._read_only = store, make_key(_KEY_NAME, token), read_only
        self._revision = 0
        self._details: dict[str, _Details] = {}
        """Those that the store had at the last read, by name."""
        self._known: dict[tuple[bytes, object], Any] = {}

    def read(self, heartbeat: Heartbeat | None = None) -> tuple[View | None, dict[str, Heartbeat]]:
        """Publish the heartbeat, and then read all. Another job's view raises `MismatchError`."""
        entries = self._store.read(self._writes_for(heartbeat) if heartbeat else {})
        if heartbeat and _DETAILS + heartbeat.info.name not in entries:
            # The others have forgotten this process while it was silent.
            entries = self._store.read(self._writes_for(heartbeat))
        known, self._known = self._known, {}  # Records that have not changed are not decoded again.
        heartbeats = {}

        def decode(raw: bytes, kind: type[_Record]) -> _Record:
            record: _Record | None = known.get((raw, kind))
            try:
                record = record or self._decode(raw, kind)
            except (ValueError, RecursionError, zlib.error) as error:
                raise MismatchError(
                    f"refused: the job's record is damaged; {_ELSEWHERE}"
                ) from error
            self._known[raw, kind] = record
            return record

        stored = entries.pop(_VIEW, None)
        self._revision = stored.revision if stored else 0
        self._details = {}
        for key, (raw, _) in sorted(entries.items()):  # The details come first.
            with contextlib.suppress(MismatchError):
                if key.startswith(_DETAILS):
                    details = decode(raw, _Details)
                    self._details[details.name] = details
                elif whole := self._with_details(decode(raw, Heartbeat)):
                    heartbeats[whole.info.name] = whole
        return (decode(stored.value, View) if stored else None), heartbeats

    def propose(self, view: View, forgetting: Iterable[str]) -> None:
        """Replaces the view that was read last, unless another has."""
        keys = [
            kind + name for name in [*forgetting][:_MAX_DELETED] for kind in (_HEARTBEATS, _DETAILS)
        ]
        self._store.swap(_VIEW, self._revision, self._sign(view), keys)

    def close(self) -> None:
        self._store.close()

    def _writes_for(self, heartbeat: Heartbeat) -> dict[str, bytes]:
        info = heartbeat.info
        details = _Details(info.name, heartbeat.fingerprint, info.island, info.peer_info)
        small = heartbeat._replace(info=info._replace(island="", peer_info=""), fingerprint="")
        writes = {_HEARTBEATS + info.name: self._sign(small)}
        if self._details.pop(info.name, None) != details:  # If the request fails, it is not known.
            writes[_DETAILS + info.name] = self._sign(details)
        return writes

    def _with_details(self, heartbeat: Heartbeat) -> Heartbeat | None:
        details = self._details.get(heartbeat.info.name)
        if details is None:  # An earlier release stored it whole.
            return heartbeat if heartbeat.fingerprint else None
        info = heartbeat.info._replace(island=details.island, peer_info=details.peer_info)
        return heartbeat._replace(info=info, fingerprint=details.fingerprint)

    def _sign(self, record: View | Heartbeat | _Details) -> bytes:
        body = zlib.compress(json.dumps(record).encode())
        return b" ".join((_VERSION.encode(), self._proof(body), body))

    def _decode(self, raw: bytes, kind: type[_Record]) -> _Record:
        version, _, rest = raw.partition(b" ")
        proof, _, body = rest.partition(b" ")
        theirs = version[:16].decode(errors="replace")
        _, _, stored_format = version.partition(b".")
        if stored_format not in _READABLE_FORMATS:
            raise MismatchError(
                f"refused: the job speaks hetccl protocol {theirs}, and this process {_VERSION}; "
                f"install the same hetccl or, {_ELSEWHERE}"
            )
        if not hmac.compare_digest(proof, self._proof(body)):
            raise MismatchError(
                f"refused: the job has another secret; set the same HETCCL_TOKEN or, {_ELSEWHERE}"
            )
        if stored_format not in _PLAIN_FORMATS:
            body = zlib.decompressobj().decompress(body, _MAX_RECORD_BYTES)
        record = msgspec.convert(json.loads(body), kind, strict=False)
        return record if theirs == _VERSION or self._read_only else _unjoinable(record, theirs)

    def _proof(self, body: bytes) -> bytes:
        return hmac.digest(self._key, body, "sha256").hex().encode()


def _unjoinable(record: _Record, version: str) -> _Record:
    """The record of a job of another release, with a fingerprint that no process here has.

    So a process is refused while that job runs, and founds a new one once it has ended.
    """
    fingerprint = (
        f"hetccl protocol {version} (this process has {_VERSION}) and {record.fingerprint}"
    )
    if not isinstance(record, View):
        return record._replace(fingerprint=fingerprint)
    members = tuple(info._replace(peer_info="") for info in record.members)  # None can be dialled.
    return record._replace(fingerprint=fingerprint, members=members)
