"""A client of etcd's HTTP gateway. `hetccl store` answers the same requests."""

import contextlib
import http.client
import json
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from hetccl.elastic.store import credentials
from hetccl.engine.errors import MismatchError, UsageError

PATH = "/v3/kv/txn"
_LOGIN_PATH = "/v3/auth/authenticate"
_MAX_ANSWERED = 128 << 20


class Entry(NamedTuple):
    value: bytes
    revision: int


def parse_address(text: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port is not None and parts.netloc == text and "@" not in text:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UsageError(f"{text!r} is not an address; write HOST:PORT, or [IPV6]:PORT")


class StoreClient:
    """Reads and writes one job's keys. A failed request raises `OSError`, and may take effect.

    A store that refuses this process's login or certificate raises `MismatchError` instead.
    """

    def __init__(self, url: str, seconds: float) -> None:
        scheme, _, rest = url.partition("://")
        hosts, _, job = rest.partition("/")
        if (
            scheme not in ("tcp", "etcd", "etcds")
            or (scheme == "tcp" and "," in hosts)
            or "/" in job
        ):
            raise UsageError(
                f"{url!r} is not a store; write tcp://HOST:PORT for `hetccl store`, or "
                "etcd://HOST:PORT,HOST:PORT,..., with etcds:// for TLS. Each may end in /JOB"
            )
        connect: Any = http.client.HTTPConnection
        if scheme == "etcds":
            connect = partial(http.client.HTTPSConnection, context=credentials.tls_context())
        self._servers: deque[http.client.HTTPConnection] = deque(
            connect(*parse_address(host), timeout=seconds) for host in hosts.split(",")
        )
        self._login = None if scheme == "tcp" else credentials.login()
        self._headers: dict[str, str] = {}
        self._prefix = f"hetccl/{job or 'default'}/"
        self._entries: dict[str, Entry] = {}

    def read(self, after: Mapping[str, bytes]) -> dict[str, Entry]:
        """All the keys, at one instant just after writing these. Malformed ones are skipped.

        Only the values that have changed since the last read cross the network.
        """
        known, self._entries = self._entries, {}
        newest = max((entry.revision for entry in known.values()), default=0)
        span = {"key": self._key(""), "range_end": _base64(f"{self._prefix[:-1]}0".encode())}
        ranges = [span | {"keys_only": True}, span | {"min_mod_revision": str(newest + 1)}]
        reads = [{"request_range": each} for each in ranges]
        *_, present, changed = self._request({"success": [*self._puts(after), *reads]})
        entries = known | self._entries_of(changed)
        current = {}
        for key, (_, revision) in self._entries_of(present).items():
            if key in entries and entries[key].revision == revision:
                current[key] = entries[key]
            elif revision <= newest:  # The store has been set back, so all must be read again.
                return self.read({})
        self._entries = current
        return dict(current)

    def _entries_of(self, response: Any) -> dict[str, Entry]:
        entries = {}
        for item in response["response_range"].get("kvs", ()):
            with contextlib.suppress(ValueError, TypeError, KeyError):
                key = b64decode(item["key"]).decode().removeprefix(self._prefix)
                entries[key] = Entry(b64decode(item.get("value", "")), int(item["mod_revision"]))
        return entries

    def swap(self, key: str, revision: int, value: bytes, deleting: Iterable[str]) -> None:
        """Compare and swap: write only if the key is still at that revision. 0 means absent."""
        same = {"key": self._key(key), "target": "MOD", "mod_revision": str(revision)}
        deletes = [{"request_delete_range": {"key": self._key(other)}} for other in deleting]
        self._request({"compare": [same], "success": self._puts({key: value}) + deletes})

    def close(self) -> None:
        self._servers[0].close()

    def _key(self, key: str) -> str:
        return _base64(f"{self._prefix}{key}".encode())

    def _puts(self, values: Mapping[str, bytes]) -> list[dict[str, Any]]:
        return [
            {"request_put": {"key": self._key(k), "value": _base64(v)}} for k, v in values.items()
        ]

    def _request(self, transaction: object) -> Any:
        """Send a transaction, to each server in turn until one answers."""
        refusals = []
        for _ in range(len(self._servers)):
            server = self._servers[0]
            try:
                status, body = self._post_logged_in(server, transaction)
                if status == HTTPStatus.OK:
                    return json.loads(body).get("responses", [])
                credentials.check_refusal(f"{server.host}:{server.port}", body)
                problem = f"it answered {status} {body[:200]!r}"
            except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
                if refusal := credentials.tls_refusal(f"{server.host}:{server.port}", error):
                    refusals.append(refusal)
                problem = str(error) or type(error).__name__
            server.close()
            self._servers.rotate(-1)
        if len(refusals) == len(self._servers):
            raise MismatchError(refusals[0])
        raise ConnectionError(f"{server.host}:{server.port}: {problem}")

    def _post_logged_in(
        self, server: http.client.HTTPConnection, message: object
    ) -> tuple[int, bytes]:
        if self._headers or not self._login:
            status, body = self._post(server, PATH, message)
            if status == HTTPStatus.OK or not (self._login and credentials.is_expired(body)):
                return status, body
        self._headers = {}
        status, body = self._post(server, _LOGIN_PATH, self._login)
        if status != HTTPStatus.OK:
            return status, body
        self._headers = {"Authorization": json.loads(body)["token"]}
        return self._post(server, PATH, message)

    def _post(
        self, server: http.client.HTTPConnection, path: str, message: object
    ) -> tuple[int, bytes]:
        server.request("POST", path, json.dumps(message).encode(), self._headers)
        response = server.getresponse()
        body = response.read(_MAX_ANSWERED + 1)
        if len(body) > _MAX_ANSWERED:
            raise ValueError(f"the job's keys take over {_MAX_ANSWERED >> 20} MiB")
        return response.status, body


def _base64(raw: bytes) -> str:
    return b64encode(raw).decode()
