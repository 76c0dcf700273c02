"""The embedded store: in one process's memory, the few etcd transactions that `client.py` sends."""

import contextlib
import itertools
import json
import socket
import socketserver
import threading
import time
from base64 import b64decode
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from hetccl.elastic.store.client import PATH
from hetccl.engine.errors import UsageError

_MAX_BYTES, _MAX_OPERATIONS = 1 << 20, 128  # The limits of one request.
_MAX_KEYS, _MAX_STORED = 16384, 64 << 20  # The bytes are counted in base64, as they are kept.
_MAX_RANGES = 2
_MAX_CONNECTIONS = 1000  # Each has a thread.

_Item = dict[str, str]


class _LimitError(Exception):
    """A request would pass one of the store's limits."""


class _Range(NamedTuple):
    first: bytes
    end: bytes
    min_revision: int
    keys_only: bool

    @classmethod
    def parse(cls, span: Any) -> "_Range":
        first, end = b64decode(span["key"]), b64decode(span["range_end"])
        return cls(first, end, int(span.get("min_mod_revision", 0)), bool(span.get("keys_only")))

    def of(self, items: dict[bytes, _Item]) -> list[_Item]:
        fields = ("key", "mod_revision") if self.keys_only else ("key", "mod_revision", "value")
        return [
            {field: item[field] for field in fields}
            for key, item in items.items()
            if self.first <= key < self.end and int(item["mod_revision"]) >= self.min_revision
        ]


class Server(socketserver.ThreadingTCPServer):
    """The store that `hetccl store` serves. It keeps nothing on disk."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise UsageError(
                f"cannot listen on {host}:{port} ({error}); give a free port of this host"
            ) from error
        self._items: dict[bytes, _Item] = {}
        self._stored = 0
        self._connections = threading.Semaphore(_MAX_CONNECTIONS)
        # So that no revision of an earlier server on this port is ever repeated.
        self._revisions = itertools.count(time.time_ns())
        self._lock = threading.Lock()

    def transact(self, request: Any) -> dict[str, Any]:
        """Run one transaction. One that is refused changes nothing."""
        compares, operations = request.get("compare", ()), request["success"]
        if max(len(compares), len(operations)) > _MAX_OPERATIONS:
            raise _LimitError(f"a request holds at most {_MAX_OPERATIONS} operations")
        ranges: list[_Range] = []
        while operations and "request_range" in operations[-1]:
            ranges.insert(0, _Range.parse(operations.pop()["request_range"]))
        if len(ranges) > _MAX_RANGES:
            raise _LimitError(f"a request reads at most {_MAX_RANGES} ranges")
        changes = dict(map(_parse_change, operations))
        responses: list[object] = [{}] * len(operations)
        with self._lock:
            for wanted in compares:
                item = self._items.get(b64decode(wanted["key"]), {})
                if item.get("mod_revision", "0") != wanted["mod_revision"]:
                    return {}
            self._apply(changes)
            responses += ({"response_range": {"kvs": each.of(self._items)}} for each in ranges)
        return {"succeeded": True, "responses": responses}

    def _apply(self, changes: dict[bytes, _Item | None]) -> None:
        keys, stored = len(self._items), self._stored
        for key, item in changes.items():
            if item and key not in self._items:
                keys += 1
            elif not item and key in self._items:
                keys -= 1
            stored += _size(item) - _size(self._items.get(key))
        if keys > _MAX_KEYS or stored > _MAX_STORED:
            raise _LimitError(
                f"the store is full, at {_MAX_KEYS} keys or {_MAX_STORED >> 20} MiB; use another"
            )
        self._stored = stored
        for key, item in changes.items():
            if item:
                self._items[key] = {**item, "mod_revision": str(next(self._revisions))}
            else:
                self._items.pop(key, None)

    def verify_request(self, request: Any, client_address: object) -> bool:
        if self._connections.acquire(blocking=False):
            return True
        why = f"the store has its {_MAX_CONNECTIONS} connections; use another"
        with contextlib.suppress(OSError):
            request.send(f"HTTP/1.1 503 Busy\r\nContent-Length: {len(why)}\r\n\r\n{why}".encode())
        return False

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self._connections.release()

    def handle_error(self, request: object, client_address: object) -> None:
        """Clients die all the time. That is what the store is for."""


def _parse_change(operation: dict[str, _Item]) -> tuple[bytes, _Item | None]:
    ((kind, fields),) = operation.items()
    key = b64decode(fields["key"])
    if kind == "request_delete_range":
        return key, None
    if kind != "request_put":
        raise ValueError(kind)
    item = {"key": fields["key"], "value": fields.get("value", "")}
    for text in item.values():
        b64decode(text, validate=True)
    return key, item


def _size(item: _Item | None) -> int:
    return len(item["key"]) + len(item["value"]) if item else 0


class _Handler(BaseHTTPRequestHandler):
    """Answers the requests of one connection."""

    server: Server
    protocol_version, timeout = "HTTP/1.1", 60
    disable_nagle_algorithm, wbufsize = True, -1
    error_content_type, error_message_format = "text/plain", "%(message)s"

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if self.path != PATH or not length.isdecimal():
            return self.send_error(HTTPStatus.NOT_FOUND)
        if int(length) > _MAX_BYTES:
            why = f"a request holds at most {_MAX_BYTES >> 20} MiB"
            return self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, why)
        try:
            answer = self.server.transact(json.loads(self.rfile.read(int(length))))
        except _LimitError as error:
            return self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, str(error))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return self.send_error(HTTPStatus.BAD_REQUEST)
        body = json.dumps(answer).encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
