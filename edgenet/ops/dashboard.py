"""Serves the dashboard's page, and the figures and pictures that it draws."""

import base64
import hmac
import re
import socket
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from edgenet.errors import EdgenetError, InputError
from edgenet.fabric.topology.listening import is_loopback
from edgenet.formats.files import read_text
from edgenet.ops.view import FleetView

WRONG_LOGIN_S = 0.5
_PAGE = Path(__file__).with_name("page")
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/map.js": ("map.js", "text/javascript"),
    "/scenes.js": ("scenes.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/dom.js": ("dom.js", "text/javascript"),
}


def read_login(path: Path) -> bytes:
    if not re.fullmatch(r"[^:\n]+:.+", login := read_text(path, 1 << 20).strip()):
        raise InputError(f"--login-file {path}: must hold one line, as in anna:a-long-password.")
    return login.encode()


class Dashboard(ThreadingHTTPServer):
    def __init__(self, view: FleetView, host: str, port: int, allow_anonymous: bool, login: bytes | None) -> None:
        if not (is_loopback(host) or allow_anonymous or login):
            raise InputError(
                f"Anyone who can reach {host} could read the results. "
                "Give it a login with --login-file, or pass --allow-anonymous to accept that."
            )
        self.view, self.is_private = view, not (allow_anonymous or login)
        self.authorization = login and b"Basic " + base64.b64encode(login)
        self.guessing = threading.Lock()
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
        # Guards against DNS rebinding: a site could point its name at this machine, and read the fleet in the browser.
        if self.server.is_private and not is_loopback(host or ""):
            self.send_error(HTTPStatus.FORBIDDEN, "Open it as localhost, or pass --allow-anonymous")
        elif not self._has_logged_in():
            self.send_response(HTTPStatus.UNAUTHORIZED)
            self.send_header("WWW-Authenticate", 'Basic realm="edgenet", charset="UTF-8"')
            self.send_header("Content-Length", "0")
            self.end_headers()
        elif path == "/fleet.json":
            self._send(msgspec.json.encode(self.server.view.snapshot()), "application/json")
        elif path.startswith("/pictures/") and (picture := self.server.view.scenes.picture(path.rpartition("/")[2])):
            self._send(picture, "image/jpeg")
        elif path in _FILES:
            self._send((_PAGE / _FILES[path][0]).read_bytes(), _FILES[path][1])
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _has_logged_in(self) -> bool:
        wanted, given = self.server.authorization, self.headers.get("Authorization", "").encode(errors="replace")
        if not (wanted and given):
            return not wanted
        with self.server.guessing:  # Correct logins also wait for the lock, or a quick reply would reveal them.
            if not (is_right := hmac.compare_digest(given, wanted)):
                time.sleep(WRONG_LOGIN_S)
        return is_right

    def _send(self, body: bytes, kind: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind if kind.startswith("image") else f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", "default-src 'self'; img-src 'self' data:")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
