"""A small HTTP server, with limits on its connections, request sizes and idle time."""

import ctypes
import json
import os
import resource
import socket
import socketserver
import ssl
import sys
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import tiffin
from tiffin_mooncake.servers.socket_owner import local_user

MAX_CONNECTIONS = 4096
MAX_BODY_BYTES = 1 << 20
MAX_IDLE_SECONDS = 120
MAX_HANDSHAKE_SECONDS = 5


class Request(NamedTuple):
    query: dict[str, str]
    body: bytes
    caller: tuple[str, int]
    server: tuple[str, int]

    def is_from_this_host(self) -> bool:
        return local_user(self.caller, self.server) is not None

    def is_from_this_user(self) -> bool:
        """Root counts too, since it can read the token."""
        return local_user(self.caller, self.server) in (os.geteuid(), 0)


class Response(NamedTuple):
    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    content_type: str = "text/plain; charset=utf-8"


# Keyed by method and path.
Routes = Mapping[tuple[str, str], Callable[[Request], Response]]


def as_json(value: object) -> Response:
    return Response(json.dumps(value).encode(), content_type="application/json")


class Server(socketserver.ThreadingTCPServer):
    """Binds its port when it is created, and serves from `start` until it is closed."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int, flag: str, certificate: bytes = b"") -> None:
        """`flag` is named in errors. With a `certificate`, clients must present the same one."""
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.routes: Routes = {}
        self._connection_slots = threading.Semaphore(MAX_CONNECTIONS)
        self._tls = _mutual_tls(certificate) if certificate else None
        try:
            super().__init__((host.strip("[]"), port), _Handler)
        except (OSError, TypeError, ValueError) as error:
            raise tiffin.Unavailable(
                f"cannot listen on port {port} of {host!r}: {error}; check the host, or change "
                f"--{flag}"
            ) from None
        self.host, self.port = host.strip("[]"), self.server_address[1]

    def start(self, routes: Routes) -> None:
        self.routes = routes
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def server_close(self) -> None:
        if self.routes:
            self.shutdown()
        super().server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._connection_slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(MAX_HANDSHAKE_SECONDS)
            with (
                self._tls.wrap_socket(request, server_side=True)
                if self._tls
                else request as connection
            ):
                super().finish_request(connection, client_address)
        finally:
            self._connection_slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        # Disconnections are normal, so they are not printed.
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, client_address)


def _create_memfd(name: bytes) -> int:
    """Call libc, because a Python that was built for an old glibc, as conda's is, lacks this."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name, close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _mutual_tls(certificate: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    # The ssl module reads a key only from a file. A memfd keeps the key off the disk.
    with os.fdopen(_create_memfd(b"certificate"), "wb", buffering=0) as file:
        file.write(certificate)
        path = f"/proc/self/fd/{file.fileno()}"
        context.load_cert_chain(path)
        context.load_verify_locations(path)
    return context


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = MAX_IDLE_SECONDS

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
        fields = dict(parse_qsl(query, errors="surrogateescape"))
        endpoints = self.client_address[:2], self.connection.getsockname()[:2]
        try:
            return route(Request(fields, body, *endpoints))
        except tiffin.InvalidArgument as error:
            return Response(str(error).encode(), HTTPStatus.BAD_REQUEST)
        except tiffin.Error as error:
            return Response(str(error).encode(), HTTPStatus.SERVICE_UNAVAILABLE)

    def log_message(self, *arguments: Any, **keywords: Any) -> None:
        """Every client polls once a second, so requests are not logged."""
