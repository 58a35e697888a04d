"""An engine's paged KV cache, saved to a store and loaded from it in one call per request."""

from collections.abc import Sequence
from typing import Any

from tiffin import _native
from tiffin._holds import Lease, lease_id
from tiffin._jobs import Job
from tiffin._options import Pin, put_options
from tiffin._store import Store
from tiffin.kv._layout import Pages, Prompt


class LeasedPrefix(Lease):
    """A lease on the first `tokens` of a prompt."""

    def __init__(self, leased: tuple[int, _native.Lease]) -> None:
        self.tokens, native = leased
        super().__init__(native)


class Cache:
    """The KV blocks in one namespace of a store.

    `page_tables` has, for each group, the page of each block from the prompt's first token on.
    Outside full attention a block may have no page: -1 or None. The caller has what it needs to go
    on at `start`.
    """

    def __init__(self, store: Store) -> None:
        self._store = store  # Keeps an embedded node running.
        self._client = store._client
        self._running = store._running

    def match(
        self,
        prompt: Prompt,
        *,
        start: int = 0,
        stop: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """The longest prefix for which every group, on every shard, has what it needs."""
        return _native.kv_match(self._client, prompt._native, start, stop).run(timeout)

    def lease(
        self,
        prompt: Prompt,
        ttl: float = 30.0,
        *,
        start: int = 0,
        stop: int | None = None,
        timeout: float | None = None,
    ) -> LeasedPrefix:
        """Match, and keep that prefix until it is loaded with `lease=`, or for `ttl` seconds."""
        task = _native.kv_lease(self._client, prompt._native, ttl, start, stop)
        return LeasedPrefix(task.run(timeout))

    def submit_lease(
        self,
        prompt: Prompt,
        ttl: float = 30.0,
        *,
        start: int = 0,
        stop: int | None = None,
        timeout: float | None = None,
    ) -> Job[LeasedPrefix]:
        task = _native.kv_lease(self._client, prompt._native, ttl, start, stop)
        return self._running.submit(task, timeout, LeasedPrefix)

    def load(
        self,
        prompt: Prompt,
        pages: Pages,
        page_tables: Sequence[Any],
        *,
        start: int = 0,
        stop: int | None = None,
        lease: Lease | int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Load what the longest prefix that is stored and has pages needs. Returns its length."""
        return self._load(prompt, pages, page_tables, start, stop, lease).run(timeout)

    def submit_load(
        self,
        prompt: Prompt,
        pages: Pages,
        page_tables: Sequence[Any],
        *,
        start: int = 0,
        stop: int | None = None,
        lease: Lease | int | None = None,
        timeout: float | None = None,
    ) -> Job[int]:
        task = self._load(prompt, pages, page_tables, start, stop, lease)
        return self._running.submit(task, timeout)

    def save(
        self,
        prompt: Prompt,
        pages: Pages,
        page_tables: Sequence[Any],
        *,
        start: int = 0,
        stop: int | None = None,
        pin: Pin = Pin.NONE,
        pin_ttl: float | None = None,
        timeout: float | None = None,
    ) -> int:
        """Store the whole blocks that the store lacks. Returns the prefix that they complete.

        A full store shortens that; a save waits only for room that the disk is about to make.
        """
        return self._save(prompt, pages, page_tables, start, stop, pin, pin_ttl).run(timeout)

    def submit_save(
        self,
        prompt: Prompt,
        pages: Pages,
        page_tables: Sequence[Any],
        *,
        start: int = 0,
        stop: int | None = None,
        pin: Pin = Pin.NONE,
        pin_ttl: float | None = None,
        timeout: float | None = None,
    ) -> Job[int]:
        task = self._save(prompt, pages, page_tables, start, stop, pin, pin_ttl)
        return self._running.submit(task, timeout)

    def _load(
        self,
        prompt: Prompt,
        pages: Pages,
        page_tables: Sequence[Any],
        start: int,
        stop: int | None,
        lease: Lease | int | None,
    ) -> "_native.Task[int]":
        transfer = _native.Transfer(page_tables, start, stop)
        return _native.kv_load(
            self._client, prompt._native, pages._native, transfer, lease_id(lease)
        )

    def _save(
        self,
        prompt: Prompt,
        pages: Pages,
        page_tables: Sequence[Any],
        start: int,
        stop: int | None,
        pin: Pin,
        pin_ttl: float | None,
    ) -> "_native.Task[int]":
        transfer = _native.Transfer(page_tables, start, stop)
        options = put_options(pin, pin_ttl, wait_for_room=False)
        return _native.kv_save(self._client, prompt._native, pages._native, transfer, options)
