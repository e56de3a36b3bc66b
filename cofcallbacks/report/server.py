"""Serves a page to this machine's browser, and nothing else to anyone."""

import re
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from cofcallbacks.errors import CofError, InputError
from cofcallbacks.report.page import Page, render, render_panels

# Any port, since an SSH tunnel may change it. A site that points its own name at 127.0.0.1 sends that name.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)
_VIEWS: dict[str, Callable[[Page], str]] = {"/": lambda page: render(page, follow=True), "/panels": render_panels}


class _Handler(BaseHTTPRequestHandler):
    server: "PanelServer"

    def do_GET(self) -> None:
        view = _VIEWS.get(self.path.partition("?")[0])
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            self._answer(HTTPStatus.FORBIDDEN, "Open this page at 127.0.0.1 or localhost.")
        elif view is None:
            self._answer(HTTPStatus.NOT_FOUND, "There is only the page at /.")
        else:
            try:
                self._answer(HTTPStatus.OK, view(self.server.page()), "text/html")
            except CofError as error:
                self._answer(HTTPStatus.SERVICE_UNAVAILABLE, str(error))

    def log_message(self, format: str, *args: Any) -> None:
        """Silent: the page asks again every few seconds."""

    def _answer(self, status: HTTPStatus, text: str, kind: str = "text/plain") -> None:
        body = text.encode("utf-8", "backslashreplace")
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)


class PanelServer(ThreadingHTTPServer):
    def __init__(self, port: int, read_page: Callable[[], Page]) -> None:
        self._read_page = read_page
        self._reading = threading.Lock()
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(f"Port {port} cannot be used ({error.strerror}). Choose another with --port.") from None

    def page(self) -> Page:
        with self._reading:  # Reading a long record takes much memory, so one at a time.
            return self._read_page()
