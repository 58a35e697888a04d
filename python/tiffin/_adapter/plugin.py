"""The client of the LMCache and SGLang plug-ins, which moves batches of host buffers by key."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeVar

import tiffin
from tiffin import _native
from tiffin._adapter.client import ReconnectingClient
from tiffin._adapter.log import RateLimitedLog
from tiffin._adapter.settings import ClientSettings, number_parser
from tiffin._handles import lease_id
from tiffin._options import put_options, salt_suffix

T = TypeVar("T")
LeaseSeconds = Annotated[float, number_parser(float, 0.001, 3600)]


@dataclass(frozen=True)
class PluginSettings(ClientSettings):
    lease_ttl: LeaseSeconds = 30.0

    def __post_init__(self) -> None:
        if not self.address:
            raise tiffin.InvalidArgument(
                "Tiffin's plug-in has no address; set `address` to the socket of `tiffin serve`"
            )


class Buffers(NamedTuple):
    """Host memory for a batch. Each key owns the next `pieces` addresses and sizes."""

    addresses: Sequence[int]
    sizes: Sequence[int]
    pieces: int = 1


class PluginClient(ReconnectingClient):
    """Works in one namespace. A failure of the store is logged and counts as a miss."""

    def __init__(self, settings: PluginSettings, namespace: str, logger: logging.Logger) -> None:
        super().__init__(settings, RateLimitedLog(logger))
        self._namespace = namespace
        self._lease_ttl = settings.lease_ttl
        try:
            self._connect().namespace(namespace)
        except tiffin.InvalidArgument:
            raise  # The address is malformed, so no retry can succeed.
        except tiffin.Error as error:
            self._log_failure(error)

    def try_call(self, call: Callable[[tiffin.Store], T], salt: str = "") -> T | None:
        """Return the call's result, or None if the store failed."""
        try:
            with self.store(self._namespace + salt_suffix(salt)) as store:
                return call(store)
        except tiffin.Error:
            return None

    def try_batch(
        self,
        keys: Sequence[str],
        call: Callable[[tiffin.Store], Sequence[T | tiffin.Error]],
        salt: str = "",
    ) -> list[T | None]:
        """Return one result for each key, with None for a key that failed."""
        results = self.try_call(call, salt) if keys else None
        if results is None:
            return [None] * len(keys)
        if errors := [result for result in results if isinstance(result, tiffin.Error)]:
            self._log_failure(errors[0])
        return [None if isinstance(result, tiffin.Error) else result for result in results]

    def sizes(self, keys: Sequence[str]) -> list[int | None]:
        return self.try_batch(keys, lambda store: store.size_many(keys))

    def lease(self, keys: Sequence[str], salt: str = "") -> tiffin.Lease | None:
        return self.try_call(lambda store: store.lease(keys, self._lease_ttl), salt)

    def put(self, keys: Sequence[str], buffers: Buffers, salt: str = "") -> list[bool | None]:
        """True: stored. False: already stored. None: failed. A full store fails without waiting."""
        addresses, sizes, pieces = buffers
        options = put_options(tiffin.Pin.NONE, None, wait_for_room=False)
        return self.try_batch(
            keys,
            lambda store: _native.put_from_addresses(
                store._client, keys, addresses, sizes, [pieces] * len(keys), options
            ).run(None),
            salt,
        )

    def get(
        self,
        keys: Sequence[str],
        buffers: Buffers,
        lease: tiffin.Lease | None = None,
        salt: str = "",
    ) -> list[bool]:
        """True where the value filled its buffer exactly. Other buffers may be overwritten too."""
        addresses, sizes, pieces = buffers
        lengths = self.try_batch(
            keys,
            lambda store: _native.get_to_addresses(
                store._client, keys, addresses, sizes, [pieces] * len(keys), lease_id(lease)
            ).run(None),
            salt,
        )
        capacities = [sum(sizes[at : at + pieces]) for at in range(0, len(sizes), pieces)]
        pairs = list(zip(lengths, capacities, strict=True))
        if any(length not in (None, capacity) for length, capacity in pairs):
            self.warn(
                "size",
                "a stored value differs in size from its buffer, and counts as a miss; give each "
                "kind of engine its own `namespace`",
            )
        return [length == capacity for length, capacity in pairs]
