"""The embedded store: in one process's memory, the few etcd transactions that `store.py` sends."""

import itertools
import json
import socket
import socketserver
import threading
import time
from base64 import b64decode
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from hetccl.elastic.store import PATH
from hetccl.engine.errors import UsageError

_MOST_BYTES = 1 << 20  # Of one request.


class Server(socketserver.ThreadingTCPServer):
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
        self._items: dict[bytes, dict[str, str]] = {}
        # So that no revision of an earlier server on this port is ever repeated.
        self._revisions = itertools.count(time.time_ns())
        self._lock = threading.Lock()

    def transact(self, request: Any) -> dict[str, Any]:
        with self._lock:
            for wanted in request.get("compare", ()):
                item = self._items.get(b64decode(wanted["key"]), {})
                if item.get("mod_revision", "0") != wanted["mod_revision"]:
                    return {}
            return {"succeeded": True, "responses": [*map(self._apply, request["success"])]}

    def _apply(self, operation: dict[str, dict[str, str]]) -> dict[str, Any]:
        ((kind, fields),) = operation.items()
        key = b64decode(fields["key"])
        if kind == "request_range":
            end = b64decode(fields["range_end"])
            return {
                "response_range": {"kvs": [v for k, v in self._items.items() if key <= k < end]}
            }
        if kind == "request_put":
            self._items[key] = {**fields, "mod_revision": str(next(self._revisions))}
        elif kind == "request_delete_range":
            self._items.pop(key, None)
        else:
            raise ValueError(kind)
        return {}

    def handle_error(self, request: object, client_address: object) -> None:
        """Clients die all the time. That is what the store is for."""


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version, timeout = "HTTP/1.1", 60
    disable_nagle_algorithm, wbufsize = True, -1

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if self.path != PATH or not length.isdecimal():
            return self.send_error(HTTPStatus.NOT_FOUND)
        if int(length) > _MOST_BYTES:
            return self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        try:
            answer = self.server.transact(json.loads(self.rfile.read(int(length))))
        except (ValueError, KeyError, TypeError, AttributeError):
            return self.send_error(HTTPStatus.BAD_REQUEST)
        body = json.dumps(answer).encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
