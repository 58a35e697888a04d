"""What the plug-ins for LMCache and SGLang share: their settings, and their way to the node."""

import difflib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeVar

import tiffin
from tiffin import _native
from tiffin._holds import lease_id
from tiffin._options import put_options

_RANGES = {"timeout": (0.001, 600), "lease_ttl": (0.001, 3600), "copy_threads": (0, 64)}
_MAX_NAMESPACE_BYTES = 64
# After a slow failure, calls fail at once for this long, so that they do not each wait in turn.
_REST_SECONDS = 5.0
_REPEAT_SECONDS = 60.0


@dataclass(frozen=True)
class Settings:
    address: str = ""  # If empty: $TIFFIN_SOCKET.
    token_file: str = ""  # For a node on the network.
    namespace: str = ""
    timeout: float = 5.0
    lease_ttl: float = 30.0
    copy_threads: int = 0


T = TypeVar("T")
S = TypeVar("S", bound=Settings)


def read_settings(kind: type[S], given: Mapping[str, Any]) -> S:
    types = {field.name: type(field.default) for field in fields(kind)}
    values: dict[str, Any] = {"address": os.environ.get("TIFFIN_SOCKET", "")}
    for name, value in given.items():
        if name not in types:
            near = difflib.get_close_matches(name, types, n=1)
            advice = f"did you mean {near[0]!r}?" if near else f"it has {', '.join(types)}"
            raise tiffin.InvalidArgument(f"Tiffin's plug-in has no setting {name!r}; {advice}")
        if value is not None:
            values[name] = _checked(name, value, types[name])
    if not values["address"]:
        raise tiffin.InvalidArgument(
            "Tiffin's plug-in has no address; set `address` to the socket of `tiffin serve`"
        )
    return kind(**values)


def _checked(name: str, value: Any, kind: type) -> Any:
    if kind is not str:
        least, most = _RANGES[name]
        if type(value) not in (int, kind) or not least <= value <= most:
            raise tiffin.InvalidArgument(f"the setting {name} is {value!r}; give {least} to {most}")
    elif not isinstance(value, str):
        raise tiffin.InvalidArgument(f"the setting {name} is {value!r}; give text")
    elif name == "namespace" and len(value.encode()) > _MAX_NAMESPACE_BYTES:
        raise tiffin.InvalidArgument(
            f"the setting namespace is too long; give up to {_MAX_NAMESPACE_BYTES} bytes"
        )
    return value


class Buffers(NamedTuple):
    """Memory on the host for a batch. Each key has the next `pieces` addresses and sizes."""

    addresses: Sequence[int]
    sizes: Sequence[int]
    pieces: int = 1


class Link:
    """For any number of threads. The node may be absent, stalled or back again at any time.

    No call raises for that: the failure is logged, and counts as a miss.
    """

    def __init__(self, settings: Settings, namespace: str, log: logging.Logger) -> None:
        self._settings = settings
        self._namespace = namespace
        self._log = log
        path = settings.token_file
        self._token = _native.read_token_file(os.fsencode(path)) if path else None
        self._lock = threading.Lock()  # Held while connecting.
        self._store: tiffin.Store | None = None
        self._is_closed = False
        self._rest_until = 0.0
        self._last_said: dict[str, float] = {}
        try:
            self._connected()
        except tiffin.InvalidArgument:
            raise  # No node will ever answer at such an address.
        except tiffin.Error as error:
            self._report(error)

    def attempt(self, call: Callable[[tiffin.Store], T]) -> T | None:
        """None if the call failed."""
        began = time.monotonic()
        if self._is_closed or began < self._rest_until:
            return None
        try:
            return call(self._connected())
        except tiffin.Error as error:
            if (now := time.monotonic()) - began > self._settings.timeout / 2:
                self._rest_until = now + _REST_SECONDS
            self._report(error)
            return None

    def batch(
        self, keys: Sequence[str], call: Callable[[tiffin.Store], Sequence[T | tiffin.Error]]
    ) -> list[T | None]:
        """A result for each key; None where it failed."""
        results = self.attempt(call) if keys else None
        if results is None:
            return [None] * len(keys)
        if errors := [result for result in results if isinstance(result, tiffin.Error)]:
            self._report(errors[0])
        return [None if isinstance(result, tiffin.Error) else result for result in results]

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        return self.batch(keys, lambda store: store.size_many(keys))

    def lease(self, keys: Sequence[str]) -> tiffin.Lease | None:
        return self.attempt(lambda store: store.lease(keys, self._settings.lease_ttl))

    def put(self, keys: Sequence[str], buffers: Buffers) -> list[bool | None]:
        """True: stored. False: there already. None: failed, which a full store does at once."""
        addresses, sizes, pieces = buffers
        options = put_options(tiffin.Pin.NONE, None, wait_for_room=False)
        return self.batch(
            keys,
            lambda store: _native.put_from_addresses(
                store._client, keys, addresses, sizes, [pieces] * len(keys), options
            ).run(None),
        )

    def get(
        self, keys: Sequence[str], buffers: Buffers, lease: tiffin.Lease | None = None
    ) -> list[bool]:
        """True where the value filled its buffer exactly. The other buffers may be changed too."""
        addresses, sizes, pieces = buffers
        lengths = self.batch(
            keys,
            lambda store: _native.get_to_addresses(
                store._client, keys, addresses, sizes, [pieces] * len(keys), lease_id(lease)
            ).run(None),
        )
        rooms = [sum(sizes[at : at + pieces]) for at in range(0, len(sizes), pieces)]
        pairs = list(zip(lengths, rooms, strict=True))
        if any(length not in (None, room) for length, room in pairs):
            self.warn(
                "size",
                "a stored value has another size than its buffer, and counts as a miss; give "
                "engines that differ a `namespace` each",
            )
        return [length == room for length, room in pairs]

    def warn(self, kind: str, message: str, *arguments: object) -> None:
        """At most once a minute for each kind, of which there are a fixed few."""
        now = time.monotonic()
        if now - self._last_said.get(kind, -_REPEAT_SECONDS) >= _REPEAT_SECONDS:
            self._last_said[kind] = now
            self._log.warning("Tiffin: " + message, *arguments)

    def close(self) -> None:
        """Cancels the calls that are under way, and ends all leases."""
        self._is_closed = True
        with self._lock:
            if self._store is not None:
                self._store.close()

    def _report(self, error: tiffin.Error) -> None:
        if not self._is_closed:
            self.warn(type(error).__name__, "the store failed, so KV is recomputed: %s", error)

    def _connected(self) -> tiffin.Store:
        if (store := self._store) is not None:
            return store
        settings = self._settings
        if not self._lock.acquire(timeout=settings.timeout):
            raise tiffin.Timeout(f"the node at {settings.address} does not answer")
        try:
            if self._is_closed:
                raise tiffin.Cancelled("the plug-in was closed")
            if self._store is None:
                self._store = tiffin.connect(
                    settings.address,
                    settings.timeout,
                    self._token,
                    copy_threads=settings.copy_threads,
                ).namespace(self._namespace)
            return self._store
        finally:
            self._lock.release()
