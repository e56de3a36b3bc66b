"""Serves a page to whoever has its address, and nothing else to anyone."""

import re
import secrets
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

from cofcallbacks.errors import CofError, InputError
from cofcallbacks.report.page import Page, render, render_panels

# Any port, since an SSH tunnel may change it. A site that points its own name at 127.0.0.1 sends that name.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)
_VIEWS: dict[str, Callable[[Page], str]] = {"/": lambda page: render(page, follow=True), "/panels": render_panels}


class _Handler(BaseHTTPRequestHandler):
    server: "PanelServer"

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        view = _VIEWS.get(path)
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            self._answer(HTTPStatus.FORBIDDEN, "Open this page at 127.0.0.1 or localhost.")
        elif not self.server.admits(parse_qs(query).get("token", [""])[0]):
            self._answer(
                HTTPStatus.FORBIDDEN, "Open the whole address that cof ui printed. Each start has a new token."
            )
        elif view is None:
            self._answer(HTTPStatus.NOT_FOUND, "There is only the page at /.")
        else:
            try:
                self._answer(HTTPStatus.OK, view(self.server.page()), "text/html")
            except CofError as error:
                self._answer(HTTPStatus.SERVICE_UNAVAILABLE, str(error))

    def log_message(self, format: str, *args: object) -> None:
        """Silent: the page asks again every few seconds."""

    def _answer(self, status: HTTPStatus, text: str, kind: str = "text/plain") -> None:
        body = text.encode("utf-8", "backslashreplace")
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Referrer-Policy", "no-referrer")
        self.end_headers()
        self.wfile.write(body)


class PanelServer(ThreadingHTTPServer):
    def __init__(self, port: int, read_page: Callable[[], Page]) -> None:
        self._read_page = read_page
        self._reading = threading.Lock()
        # Every user of the machine can reach 127.0.0.1. No cookie holds it: browsers send those to the other ports too.
        self._token = secrets.token_hex(16)
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(f"Port {port} cannot be used ({error.strerror}). Choose another with --port.") from None

    @property
    def address(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/?token={self._token}"

    def admits(self, token: str) -> bool:
        return secrets.compare_digest(token.encode(), self._token.encode())

    def page(self) -> Page:
        with self._reading:  # Reading a long record takes much memory, so one at a time.
            return self._read_page()
