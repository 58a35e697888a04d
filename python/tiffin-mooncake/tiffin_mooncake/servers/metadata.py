"""Serves the metadata port, where Mooncake's transfer engine finds its peers. Tiffin ignores it.

That engine cannot present a token, so by default the port serves only the master's own user.
"""

import threading
from collections.abc import Callable
from http import HTTPStatus

from tiffin import InvalidArgument, StoreFull
from tiffin_mooncake.servers.web import Request, Response, Routes

MAX_BYTES = 256 << 20
_BYTES_PER_ENTRY = 256

_NOT_FOUND = Response(b"metadata not found", HTTPStatus.NOT_FOUND)
_FORBIDDEN = Response(
    b"only the master's own user on its own host may use this port; use P2PHANDSHAKE, or start the "
    b"master with --tiffin_open_metadata",
    HTTPStatus.FORBIDDEN,
)


class Metadata:
    def __init__(self, is_open: bool) -> None:
        self._is_open = is_open
        self._lock = threading.Lock()
        self._values: dict[str, bytes] = {}
        self._bytes = 0

    def routes(self) -> Routes:
        return {
            ("GET", "/metadata"): self._guarded(self._get),
            ("PUT", "/metadata"): self._guarded(self._put),
            ("DELETE", "/metadata"): self._guarded(self._delete),
            ("GET", "/health"): lambda _: Response(b"OK"),
        }

    def _guarded(self, route: Callable[[Request], Response]) -> Callable[[Request], Response]:
        def serve(request: Request) -> Response:
            return route(request) if self._is_open or request.is_from_this_user() else _FORBIDDEN

        return serve

    def _get(self, request: Request) -> Response:
        value = self._values.get(_key_of(request))
        return _NOT_FOUND if value is None else Response(value, content_type="application/json")

    def _put(self, request: Request) -> Response:
        key = _key_of(request)
        with self._lock:
            total = self._bytes + _cost(key, request.body) - _cost(key, self._values.get(key))
            if total > MAX_BYTES:
                raise StoreFull(f"the metadata has {MAX_BYTES} bytes, its limit; delete some")
            self._values[key], self._bytes = request.body, total
        return Response(b"metadata updated")

    def _delete(self, request: Request) -> Response:
        key = _key_of(request)
        with self._lock:
            value = self._values.pop(key, None)
            self._bytes -= _cost(key, value)
        return _NOT_FOUND if value is None else Response(b"metadata deleted")


def _key_of(request: Request) -> str:
    if not request.query.get("key"):
        raise InvalidArgument("there is no key; add ?key=NAME")
    return request.query["key"]


def _cost(key: str, value: bytes | None) -> int:
    return 0 if value is None else len(key) + len(value) + _BYTES_PER_ENTRY
