"""An engine's paged KV cache, saved to a store and loaded from it in one call per request."""

from collections.abc import Sequence
from typing import Any

from tiffin import _native
from tiffin._holds import Lease, lease_id
from tiffin._jobs import Job
from tiffin._options import Pin, put_options
from tiffin._store import Store
from tiffin.kv._documents import Document, DocumentPages
from tiffin.kv._layout import Pages, Prompt
from tiffin.kv._plan import LayerProgress, Moved, Plan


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
        replicas: int = 1,
        timeout: float | None = None,
    ) -> int:
        """Store the whole blocks that the store lacks. Returns the prefix that they complete.

        A full store shortens that; a save waits only for room that the disk is about to make.
        """
        return self._save(prompt, pages, page_tables, start, stop, pin, pin_ttl, replicas).run(
            timeout
        )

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
        replicas: int = 1,
        timeout: float | None = None,
    ) -> Job[int]:
        task = self._save(prompt, pages, page_tables, start, stop, pin, pin_ttl, replicas)
        return self._running.submit(task, timeout)

    def load_plan(
        self,
        plan: Plan,
        pages: Pages,
        *,
        leased: bool = False,
        by_layer: LayerProgress | None = None,
        after: Any = None,
        timeout: float | None = None,
    ) -> Moved:
        """Fill this rank's pages of a plan, as far as the store has their blocks.

        `leased` says that a lease has counted the hits; it goes on, for the other ranks. On a GPU
        the copy waits for `after`, from `pages.mark()`, or else for the current stream.
        """
        return Moved(*self._load_plan(plan, pages, leased, by_layer, after).run(timeout))

    def submit_load_plan(
        self,
        plan: Plan,
        pages: Pages,
        *,
        leased: bool = False,
        by_layer: LayerProgress | None = None,
        after: Any = None,
        timeout: float | None = None,
    ) -> Job[Moved]:
        task = self._load_plan(plan, pages, leased, by_layer, after)
        return self._running.submit(task, timeout, Moved._make)

    def save_plan(
        self, plan: Plan, pages: Pages, *, after: Any = None, timeout: float | None = None
    ) -> Moved:
        """Store those of this rank's blocks in a plan that the store lacks."""
        return Moved(*self._save_plan(plan, pages, after).run(timeout))

    def submit_save_plan(
        self, plan: Plan, pages: Pages, *, after: Any = None, timeout: float | None = None
    ) -> Job[Moved]:
        return self._running.submit(self._save_plan(plan, pages, after), timeout, Moved._make)

    def save_document(
        self,
        document: Document,
        pages: DocumentPages,
        page_tables: Sequence[Any],
        *,
        after: Any = None,
        timeout: float | None = None,
    ) -> bool:
        """Store it from pages that have it right behind its preamble. False: no room for all."""
        transfer = _native.Transfer(page_tables, 0, None)
        task = pages._native.save(self._client, document, transfer, after or pages.mark())
        return task.run(timeout)

    def load_documents(
        self,
        placements: Sequence[tuple[Document, int] | tuple[Document, int, int]],
        pages: DocumentPages,
        page_tables: Sequence[Any],
        *,
        start: int = 0,
        stop: int | None = None,
        after: Any = None,
        timeout: float | None = None,
    ) -> list[bool]:
        """Load each document at its position, turning its keys on the way.

        A third member turns them to that position instead. Only tokens from `start` to `stop` are
        written, and nothing need be aligned. False for a document that the store lacks any of.
        """
        transfer = _native.Transfer(page_tables, start, stop)
        task = pages._native.load(self._client, placements, transfer, after or pages.mark())
        return task.run(timeout)

    def _load_plan(
        self, plan: Plan, pages: Pages, leased: bool, by_layer: LayerProgress | None, after: Any
    ) -> "_native.Task[tuple[list[int], int]]":
        progress = None if by_layer is None else by_layer._native
        return plan._native.load(
            self._client, pages._native, after or pages.mark(), leased, progress
        )

    def _save_plan(
        self, plan: Plan, pages: Pages, after: Any
    ) -> "_native.Task[tuple[list[int], int]]":
        return plan._native.save(self._client, pages._native, after or pages.mark())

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
        replicas: int,
    ) -> "_native.Task[int]":
        transfer = _native.Transfer(page_tables, start, stop)
        options = put_options(pin, pin_ttl, replicas=replicas, wait_for_room=False)
        return _native.kv_save(self._client, prompt._native, pages._native, transfer, options)
