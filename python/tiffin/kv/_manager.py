"""Hands out an engine's KV pages to sequences, and reuses what earlier ones computed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tiffin import _native
from tiffin._holds import Scoped
from tiffin._options import Key
from tiffin._store import Store
from tiffin.errors import InvalidArgument
from tiffin.kv._layout import Media, Pages
from tiffin.kv._pools import Pools

DEFAULT_PRIORITY = 35


@dataclass(frozen=True)
class Retention:
    """How much the blocks that overlap some tokens are worth keeping, from 0 to 100.

    After `duration` seconds from when a block becomes reusable, it has the default of 35 again.
    """

    priority: int
    start: int = 0
    stop: int | None = None
    duration: float | None = None


class BlockEvent(NamedTuple):
    """A whole block became reusable in a pool, or left it."""

    number: int  # From 0. A gap means that the buffer overflowed.
    kind: Literal["stored", "removed"]
    pool: int
    key: bytes  # That of the pool's first group, on shard 0.
    parent: bytes | None
    tokens: list[int]  # Of a stored block.
    priority: int


class ManagerStats(NamedTuple):
    prompt_tokens: int
    reused_tokens: int
    loaded_tokens: int  # Of those reused, the ones that the store made possible.
    evicted_blocks: int
    offloaded_blocks: int
    copied_pages: int
    store_errors: int
    last_store_error: str | None


class _Info(NamedTuple):
    tokens: int
    start: int
    stop: int
    reused_tokens: int
    loaded_tokens: int
    loading: bool


class Sequence(Scoped):
    """A request's pages, held until `free()` or the end of a `with` block."""

    def __init__(self, manager: "BlockManager", number: int) -> None:
        self._manager = manager  # Keeps its store and its copy_page alive.
        self._native = manager._native
        self._number = number
        self._freed = False

    def __len__(self) -> int:
        return self._info().tokens

    @property
    def loading(self) -> bool:
        """Whether blocks are still coming from the store. `grow` would wait for them."""
        return self._info().loading

    @property
    def step(self) -> range:
        """The tokens to compute next. The KV of all before them is in the pages."""
        info = self._info()
        return range(info.start, info.stop)

    @property
    def reused_tokens(self) -> int:
        return self._info().reused_tokens

    @property
    def loaded_tokens(self) -> int:
        """Of those reused, the ones that the store made possible."""
        return self._info().loaded_tokens

    def page_table(self, group: int = 0) -> list[int]:
        """The page of each block, or -1. Recurrent state has one: the last, updated in place."""
        return self._native.page_table(self._number, group)

    def grow(self, tokens: Any = (), *, max_step_tokens: int | None = None) -> bool:
        """Append tokens and prepare the next step. False, with no change, if there is no room.

        The step is shorter than what is left if a window's pool has no more room, or to leave a
        snapshot of recurrent state. A token and its drafts always stay together.
        """
        return self._native.grow(self._number, tokens, max_step_tokens)

    def rewind(self, tokens: int) -> None:
        """Drop the last tokens, such as rejected drafts.

        After `advance` it can go back only as far as the windows reach, and not in recurrent state.
        """
        self._native.rewind(self._number, tokens)

    def advance(self) -> None:
        """Say that the step's KV has been written, which makes its blocks reusable."""
        self._native.advance(self._number)

    def fork(self) -> "Sequence":
        """A second sequence on the same pages, each copied when first written. Between steps."""
        return Sequence(self._manager, self._native.fork(self._number))

    def free(self) -> None:
        """End it at any point, also to preempt it. What it advanced over stays reusable."""
        if not self._freed:
            self._freed = True
            self._native.free(self._number)

    def __enter__(self) -> "Sequence":
        return self

    def _end(self) -> None:
        self.free()

    def _info(self) -> _Info:
        return _Info(*self._native.info(self._number))


class BlockManager:
    """Manages the pages of `pools`, whose memory the engine allocates.

    With `pages` it copies them itself, as forks and some reuse need. For pages out of its reach,
    `copy_page(group, source, target)` does that instead. With `pages` and a `store`, evicted blocks
    of at least `offload_priority` go there, and come back on a hit. A store that fails costs only
    reuse: a call to it takes up to `store_timeout`, and it is then left alone five times as long.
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
    ) -> None:
        if pages is None and store is not None:
            raise InvalidArgument("a store needs the pages to move blocks from; give pages too")
        if pages is not None and copy_page is not None:
            raise InvalidArgument("give pages or copy_page, but not both")
        self.pools = pools
        self._store = store
        self._copy_page = copy_page
        self._native = _native.BlockManager(
            pools._native, reuse, partial_reuse, max_events, offload_priority, store_timeout
        )
        if pages is not None:
            self._native.attach(pages._native, None if store is None else store._client)
        if copy_page is not None:
            self._native.attach_copy(copy_page)

    @property
    def free_pages(self) -> list[int]:
        """For each pool. Pages that hold a reusable block are free."""
        return self._native.free_pages()

    @property
    def available_tokens(self) -> int:
        """The tightest pool's free pages in tokens, less extra and draft tokens; at least 0."""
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
        """Start a sequence on the longest prefix that can be reused. None if it does not fit now.

        Raises `InvalidArgument` if it is longer than `pools.max_tokens`, and so never will.
        """
        limits = (max_reused_tokens, max_step_tokens)
        request = _native.Request(tokens, max_new_tokens, adapter, salt, media, retention, *limits)
        number = self._native.add(request)
        return None if number is None else Sequence(self, number)

    def fits(self, tokens: Any, max_new_tokens: int = 0, **keys: Any) -> bool:
        """Whether `add` would succeed, and then every `grow`, if the other sequences stood still.

        `keys` are `adapter`, `salt`, `media` and `max_reused_tokens`, as for `add`.
        """
        return self._native.fits(_question(tokens, max_new_tokens, **keys))

    def demand(self, tokens: Any, max_new_tokens: int = 0, **keys: Any) -> list[int]:
        """For each pool, the most free pages that such a request would take at once."""
        return self._native.demand(_question(tokens, max_new_tokens, **keys))

    def take_events(self) -> list[BlockEvent]:
        """Those since the last call: the newest `max_events`."""
        return [BlockEvent(*fields) for fields in self._native.take_events()]

    def stats(self) -> ManagerStats:
        return ManagerStats(*self._native.stats())


def _question(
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
