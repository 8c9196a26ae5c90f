"""The loopback server through which Python and `runner.mjs` talk."""

from __future__ import annotations

import contextlib
import io
import json
import mimetypes
import queue
import secrets
import shutil
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, BinaryIO

Message = dict[str, Any]
_LONGEST_WAIT = 60.0  # Node gives up on a request that goes unanswered for five minutes
_TYPES = {".mjs": "text/javascript", ".wasm": "application/wasm"}


class Server(ThreadingHTTPServer):
    """Serves what it was given and nothing else, under an address that others cannot guess.

    Attributes:
        files: What GET finds, by name. PUT adds to it.
        commands: What the runner is to do. It POSTs the reply to one, and is given the next.
        page_closed: Set when a page lets go of the request that it keeps open while it lives.
    """

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.prefix = f"/{secrets.token_urlsafe()}/"
        self.address = f"http://127.0.0.1:{self.server_port}{self.prefix}"
        self.files: dict[str, Path | bytes] = {}
        self.commands: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.page_closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    disable_nagle_algorithm = True  # or a body waits until its headers are acknowledged

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the runner was stopped
            super().handle()

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        if not self.path.startswith(self.server.prefix):
            self.send_error(HTTPStatus.NOT_FOUND)
            return False
        self.name = self.path.removeprefix(self.server.prefix)
        return True

    def do_GET(self) -> None:
        if self.name == "lifeline":
            self._hold()
            return
        content = self.server.files.get(self.name)
        if content is None:
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as stream:
            self._send(stream)

    def do_PUT(self) -> None:
        self.server.files[self.name] = self._body()
        self._send(io.BytesIO())

    def do_POST(self) -> None:
        if (reply := json.loads(self._body())) is not None:
            self.server.replies.put(reply)
        command = None
        with contextlib.suppress(queue.Empty):
            command = self.server.commands.get(timeout=_LONGEST_WAIT)
        self._send(io.BytesIO(json.dumps(command).encode()))

    def log_message(self, format: str, *args: object) -> None:
        pass

    def _hold(self) -> None:
        try:
            self._send(io.BytesIO(), length=1)  # a byte that never comes
            self.rfile.read()
        finally:
            self.server.page_closed.set()

    def _body(self) -> bytes:
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def _send(self, stream: BinaryIO, length: int | None = None) -> None:
        kind = _TYPES.get(Path(self.name).suffix) or mimetypes.guess_type(self.name)[0]
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind or "application/octet-stream")
        self.send_header("Content-Length", str(length or stream.seek(0, io.SEEK_END)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        stream.seek(0)
        shutil.copyfileobj(stream, self.wfile)
