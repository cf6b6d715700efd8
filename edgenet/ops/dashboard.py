"""Serves the dashboard's page, and the snapshots that it draws."""

import socket
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from edgenet.errors import EdgenetError, InputError
from edgenet.ops.view import Snapshot
from edgenet.topology.listening import is_loopback

_PAGE = Path(__file__).with_name("page")
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/map.js": ("map.js", "text/javascript"),
    "/dom.js": ("dom.js", "text/javascript"),
}


class Dashboard(ThreadingHTTPServer):
    def __init__(self, snapshot: Callable[[], Snapshot], host: str, port: int, allow_anonymous: bool) -> None:
        if not (is_loopback(host) or allow_anonymous):
            raise InputError(
                f"Anyone who can reach {host} could read the results. Pass --allow-anonymous to accept it."
            )
        self.snapshot, self.is_private = snapshot, not allow_anonymous
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise EdgenetError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port.") from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_port}/"


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = 10

    def handle(self) -> None:
        try:
            super().handle()
        except (ConnectionError, ValueError):  # The browser has gone, or sent no URL.
            self.close_connection = True

    def do_GET(self) -> None:
        path, host = urlsplit(self.path).path, urlsplit(f"//{self.headers.get('Host', '')}").hostname
        # Or another site could point its own name at this machine, and read the fleet through the user's browser.
        if self.server.is_private and not is_loopback(host or ""):
            self.send_error(HTTPStatus.FORBIDDEN, "Open it as localhost, or pass --allow-anonymous")
        elif path == "/fleet.json":
            self._send(msgspec.json.encode(self.server.snapshot()), "application/json")
        elif path in _FILES:
            self._send((_PAGE / _FILES[path][0]).read_bytes(), _FILES[path][1])
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _send(self, body: bytes, kind: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", "default-src 'self'; img-src data:")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
