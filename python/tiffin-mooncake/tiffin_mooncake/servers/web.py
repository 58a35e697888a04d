"""A small HTTP server with a bound on everything."""

import contextlib
import json
import resource
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import tiffin

MAX_CONNECTIONS = 4096
MAX_BODY_BYTES = 1 << 20
MAX_SILENCE_SECONDS = 120


class Request(NamedTuple):
    query: dict[str, str]
    body: bytes


class Response(NamedTuple):
    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    content_type: str = "text/plain; charset=utf-8"


# By method and path.
Routes = Mapping[tuple[str, str], Callable[[Request], Response]]


def as_json(value: object) -> Response:
    return Response(json.dumps(value).encode(), content_type="application/json")


@contextlib.contextmanager
def serving(host: str, port: int, flag: str, routes: Routes) -> Iterator[int]:
    """Yields the port. `flag` is the one that chooses it."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        server = _Server(host, port, routes)
    except (OSError, ValueError) as error:
        raise tiffin.Unavailable(
            f"cannot listen on port {port} of {host!r}: {error}; check the host, or change --{flag}"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int, routes: Routes) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.routes = routes
        self._places = threading.Semaphore(MAX_CONNECTIONS)
        super().__init__((host.strip("[]"), port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Callers come and go.
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = MAX_SILENCE_SECONDS

    def _serve(self) -> None:
        response = self._respond()
        self.send_response(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(response.body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(response.body)

    do_GET = do_PUT = do_POST = do_DELETE = _serve  # noqa: N815

    def _respond(self) -> Response:
        length = self.headers.get("Content-Length", "0")
        is_bounded = length.isdecimal() and len(length) < 10 and int(length) <= MAX_BODY_BYTES
        if not is_bounded or "Transfer-Encoding" in self.headers:
            self.close_connection = True
            remedy = f"give a Content-Length of at most {MAX_BODY_BYTES}"
            return Response(remedy.encode(), HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        body = self.rfile.read(int(length))
        if len(body) < int(length):
            raise ConnectionError("the body was cut off")
        path, _, query = self.path.partition("?")
        route = self.server.routes.get((self.command, path))
        if route is None:
            offered = ", ".join(" ".join(each) for each in self.server.routes)
            return Response(f"this port serves {offered}".encode(), HTTPStatus.NOT_FOUND)
        try:
            return route(Request(dict(parse_qsl(query, errors="surrogateescape")), body))
        except tiffin.InvalidArgument as error:
            return Response(str(error).encode(), HTTPStatus.BAD_REQUEST)
        except tiffin.Error as error:
            return Response(str(error).encode(), HTTPStatus.SERVICE_UNAVAILABLE)

    def log_message(self, *arguments: Any, **keywords: Any) -> None:
        """Every client asks each second, so requests are not logged."""
