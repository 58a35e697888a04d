"""Allocates an engine's KV pages to sequences, and reuses blocks that earlier ones computed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tiffin import _native
from tiffin._handles import Scoped
from tiffin._options import Key
from tiffin._store import Store
from tiffin.errors import InvalidArgument
from tiffin.kv._layout import Media, Pages
from tiffin.kv._pools import Pools

DEFAULT_PRIORITY = 35


@dataclass(frozen=True)
class Retention:
    """The eviction priority, from 0 to 100, of the blocks that overlap tokens `start` to `stop`.

    The lowest priority is evicted first. A block returns to the default of 35 once `duration`
    seconds have passed since it became reusable.
    """

    priority: int
    start: int = 0
    stop: int | None = None
    duration: float | None = None


class BlockEvent(NamedTuple):
    """Reports that a full block became reusable in a pool, or was evicted from it."""

    number: int  # Counts from 0. A gap means that the event buffer overflowed.
    kind: Literal["stored", "removed"]
    pool: int
    key: bytes  # The block's key in the pool's first group, on shard 0.
    parent: bytes | None
    tokens: list[int]  # Set only for "stored" events.
    priority: int


class ManagerStats(NamedTuple):
    prompt_tokens: int
    reused_tokens: int
    loaded_tokens: int  # The part of `reused_tokens` that was reused thanks to the store.
    evicted_blocks: int
    offloaded_blocks: int
    copied_pages: int
    store_errors: int
    last_store_error: str | None


class _SequenceInfo(NamedTuple):
    tokens: int
    start: int
    stop: int
    reused_tokens: int
    loaded_tokens: int
    loading: bool


class Sequence(Scoped):
    """The pages of one request. They stay allocated until `free()` or the end of a `with` block."""

    def __init__(self, manager: "BlockManager", sequence_id: int) -> None:
        self._manager = manager  # Keeps the manager's store and `copy_page` alive.
        self._native = manager._native
        self._id = sequence_id
        self._freed = False

    def __len__(self) -> int:
        return self._info().tokens

    @property
    def loading(self) -> bool:
        """Whether blocks are still loading from the store, in which case `grow` blocks."""
        return self._info().loading

    @property
    def step(self) -> range:
        """The tokens to compute next. The KV of all earlier tokens is in the pages."""
        info = self._info()
        return range(info.start, info.stop)

    @property
    def reused_tokens(self) -> int:
        return self._info().reused_tokens

    @property
    def loaded_tokens(self) -> int:
        """The part of `reused_tokens` that was reused thanks to the store."""
        return self._info().loaded_tokens

    def page_table(self, group: int = 0) -> list[int]:
        """Return each block's page, or -1. Recurrent state is updated in place in the last one."""
        return self._native.page_table(self._id, group)

    def grow(self, tokens: Any = (), *, max_step_tokens: int | None = None) -> bool:
        """Append tokens and prepare the next step. If too few pages are free, only return False.

        The step may cover only part of the remaining tokens if a window's pool is full, or to allow
        a snapshot of recurrent state. A token and its draft tokens are never split.
        """
        return self._native.grow(self._id, tokens, max_step_tokens)

    def rewind(self, tokens: int) -> None:
        """Drop the last `tokens` tokens, such as rejected drafts.

        Tokens that `advance` has passed can be dropped only while the windows still have the needed
        blocks, and never with recurrent state.
        """
        self._native.rewind(self._id, tokens)

    def advance(self) -> None:
        """Record that the step's KV has been written, which makes its full blocks reusable."""
        self._native.advance(self._id)

    def fork(self) -> "Sequence":
        """Return a sequence that shares these pages, with copy-on-write. Call it between steps."""
        return Sequence(self._manager, self._native.fork(self._id))

    def free(self) -> None:
        """End or preempt the sequence. The tokens that `advance` has passed stay reusable."""
        if not self._freed:
            self._freed = True
            self._native.free(self._id)

    def __enter__(self) -> "Sequence":
        return self

    def _end(self) -> None:
        self.free()

    def _info(self) -> _SequenceInfo:
        return _SequenceInfo(*self._native.info(self._id))


class BlockManager:
    """Manages the pages of `pools`, whose memory the engine allocates.

    Forks and some reuse require page copies. The manager performs them itself if it has `pages`,
    and otherwise calls `copy_page(group, source, target)`.

    With `pages` and a `store`, evicted blocks of at least `offload_priority` are saved to the store
    and loaded again on a hit. A failure of the store only reduces reuse. Each request to it takes
    at most `store_timeout`, and after a failure the store is not used for five times that long.
    `prefill_rate` is as for `Cache.match`.
    """

    def __init__(
        self,
        pools: Pools,
        pages: Pages | None = None,
        store: Store | None = None,
        *,
        copy_page: Callable[[int, int, int], object] | None = None,
        reuse: bool = True,
        partial_reuse: bool = True,
        max_events: int = 0,
        offload_priority: int = DEFAULT_PRIORITY,
        store_timeout: float = 1.0,
        prefill_rate: float = 0.0,
    ) -> None:
        if pages is None and store is not None:
            raise InvalidArgument("a store needs the pages to move blocks from; give pages too")
        if pages is not None and copy_page is not None:
            raise InvalidArgument("give pages or copy_page, but not both")
        self.pools = pools
        self._store = store
        self._copy_page = copy_page
        self._native = _native.BlockManager(
            pools._native,
            reuse,
            partial_reuse,
            max_events,
            offload_priority,
            store_timeout,
            prefill_rate,
        )
        if pages is not None:
            self._native.attach(pages._native, None if store is None else store._client)
        if copy_page is not None:
            self._native.attach_copy(copy_page)

    @property
    def free_pages(self) -> list[int]:
        """The number of free pages in each pool, including those that hold a reusable block."""
        return self._native.free_pages()

    @property
    def available_tokens(self) -> int:
        """The free tokens of the most constrained pool, minus extra and draft tokens, or 0."""
        return self._native.available_tokens()

    def add(
        self,
        tokens: Any,
        max_new_tokens: int = 0,
        *,
        adapter: Key | None = None,
        salt: Key | None = None,
        media: Iterable[Media] = (),
        retention: Iterable[Retention] = (),
        max_reused_tokens: int | None = None,
        max_step_tokens: int | None = None,
    ) -> Sequence | None:
        """Start a sequence that reuses the longest cached prefix, or return None if pages are
        short.

        Raises `InvalidArgument` if the request is longer than `pools.max_tokens`, and so can never
        fit.
        """
        limits = (max_reused_tokens, max_step_tokens)
        request = _native.Request(tokens, max_new_tokens, adapter, salt, media, retention, *limits)
        sequence_id = self._native.add(request)
        return None if sequence_id is None else Sequence(self, sequence_id)

    def fits(self, tokens: Any, max_new_tokens: int = 0, **keys: Any) -> bool:
        """Return whether `add` and every later `grow` would succeed if no other sequence changed.

        `keys` may contain `adapter`, `salt`, `media` and `max_reused_tokens`, as for `add`.
        """
        return self._native.fits(_sizing_request(tokens, max_new_tokens, **keys))

    def demand(self, tokens: Any, max_new_tokens: int = 0, **keys: Any) -> list[int]:
        """Return, for each pool, the peak number of free pages that the request would take."""
        return self._native.demand(_sizing_request(tokens, max_new_tokens, **keys))

    def take_events(self) -> list[BlockEvent]:
        """Return the events since the last call, limited to the newest `max_events`."""
        return [BlockEvent(*fields) for fields in self._native.take_events()]

    def stats(self) -> ManagerStats:
        return ManagerStats(*self._native.stats())


def _sizing_request(
    tokens: Any,
    max_new_tokens: int,
    *,
    adapter: Key | None = None,
    salt: Key | None = None,
    media: Iterable[Media] = (),
    max_reused_tokens: int | None = None,
) -> _native.Request:
    return _native.Request(
        tokens, max_new_tokens, adapter, salt, media, (), max_reused_tokens, None
    )
