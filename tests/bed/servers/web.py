"""A loopback HTTP server whose behaviour is a function, which makes proxies and stand-ins short."""

import base64
import contextlib
import http.client
import json
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from bed.process import HOST

HOP_HEADERS = {"connection", "content-length", "transfer-encoding", "expect", "accept-encoding"}


@dataclass(frozen=True)
class Request:
    method: str
    target: str  # The path and the query, as they were sent.
    headers: dict[str, str] = field(default_factory=dict)  # By lower-case name.
    body: bytes = b""

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)

    def json(self) -> Any:
        return json.loads(self.body)


Handler = Callable[[Request], Response]
# Sees a request first, and may answer it or pass it on to the handler that it is given.
Layer = Callable[[Request, Handler], Response]
HANG_UP = Response(0)


def answer(status: int, content: object, headers: dict[str, str] | None = None) -> Response:
    return Response(status, json.dumps(content).encode(), {"content-type": "application/json", **(headers or {})})


def basic(user: str, password: str) -> str:
    """The Authorization header's value."""
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def forward(url: str) -> Handler:
    """Passes requests on to the server at `url`."""

    def handle(request: Request) -> Response:
        headers = {name: value for name, value in request.headers.items() if name not in HOP_HEADERS}
        with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:
            connection.request(request.method, request.target, request.body or None, headers)
            got = connection.getresponse()
            return Response(got.status, got.read(), {name.lower(): value for name, value in got.getheaders()})

    return handle


class Server:
    """Sends each request through `layers`, first to last, and then to `handler`. `log` holds what was exchanged."""

    def __init__(self, handler: Handler, *layers: Layer, tls: ssl.SSLContext | None = None) -> None:
        self.layers = list(layers)
        self.log: list[tuple[Request, Response]] = []
        self._handler = handler
        self._failures: list[Exception] = []
        self._listener = _Listener(self, tls)
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self._listener.server_port}"
        threading.Thread(target=self._listener.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown()
        self._listener.server_close()
        # The client would take a layer's own failure for an outage, retry, and hide it.
        if self._failures:
            raise self._failures[0]

    def requests(self, status: int | None = None) -> list[Request]:
        return [request for request, response in self.log if status in (None, response.status)]

    def serve(self, request: Request) -> Response:
        try:
            response = self._through(list(self.layers), request)
        except Exception as failure:
            self._failures.append(failure)
            response = Response(500)
        self.log.append((request, response))
        return response

    def _through(self, layers: list[Layer], request: Request) -> Response:
        if not layers:
            return self._handler(request)
        return layers[0](request, lambda passed: self._through(layers[1:], passed))


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, owner: Server, tls: ssl.SSLContext | None) -> None:
        super().__init__((HOST, 0), _Connection)
        self.owner = owner
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)


class _Connection(BaseHTTPRequestHandler):
    server: _Listener
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # Clients get killed, and some tests have them refuse the certificate.
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def do_GET(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        length = int(headers.get("content-length", 0))
        body = self.rfile.read(length)
        whole = len(body) == length
        response = self.server.owner.serve(Request(self.command, self.path, headers, body)) if whole else HANG_UP
        if response is HANG_UP:
            self.close_connection = True
            return
        self.send_response_only(response.status)
        for name, value in response.headers.items():
            if name not in HOP_HEADERS:
                self.send_header(name, value)
        bodiless = self.command == "HEAD"
        stated = response.headers.get("content-length", "0") if bodiless else str(len(response.body))
        self.send_header("Content-Length", stated)
        self.end_headers()
        if not bodiless:
            self.wfile.write(response.body)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_: object) -> None:
        pass
