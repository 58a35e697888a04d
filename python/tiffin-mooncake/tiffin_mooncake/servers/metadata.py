"""The metadata port. Tiffin needs none, but Mooncake's transfer engine finds its peers there."""

import threading
from http import HTTPStatus

from tiffin import InvalidArgument, StoreFull
from tiffin_mooncake.servers.web import Request, Response, Routes

MAX_BYTES = 256 << 20
_BYTES_PER_ENTRY = 256

_NOT_FOUND = Response(b"metadata not found", HTTPStatus.NOT_FOUND)


class Metadata:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[str, bytes] = {}
        self._bytes = 0

    def routes(self) -> Routes:
        return {
            ("GET", "/metadata"): self._get,
            ("PUT", "/metadata"): self._put,
            ("DELETE", "/metadata"): self._delete,
            ("GET", "/health"): lambda _: Response(b"OK"),
        }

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
