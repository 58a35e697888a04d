"""An engine's paged KV cache, saved to a store and loaded from it in one call per request."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tiffin import _native
from tiffin._holds import Lease, lease_id
from tiffin._jobs import Job
from tiffin._options import Key, Memory, Pin, put_options
from tiffin._store import Store
from tiffin.errors import InvalidArgument

__all__ = ["Cache", "Group", "Layout", "LeasedPrefix", "Media", "Pages", "Prompt"]


@dataclass(frozen=True)
class Group:
    """Full-attention layers whose pages have one shape. A stored block holds one page of each.

    `dtype` is torch's name for it. `page_format` names whatever else decides the meaning of a
    page's bytes, such as the order of its axes. `shards` is 1 if all ranks hold the same.
    """

    name: str
    layers: Sequence[int]
    dtype: str
    page_shape: Sequence[int]
    block_tokens: int = 16
    page_format: str = ""
    shards: int = 1


@dataclass(frozen=True)
class Media:
    """An image, sound or embedding behind `length` tokens. `id` is a digest of its content."""

    id: Key
    offset: int
    length: int


class Layout:
    """What an engine's cache looks like. `model` and `revision` must tell all weights apart."""

    def __init__(self, model: Key, groups: Iterable[Group], revision: Key = "") -> None:
        self.groups = tuple(groups)
        self._native = _native.Layout(model, revision, self.groups)

    @property
    def alignment(self) -> int:
        """Matches, and the starts of transfers, are multiples of this many tokens."""
        return self._native.alignment

    @property
    def digest(self) -> bytes:
        return self._native.digest


class Prompt:
    """The block keys of a list or 1-D tensor of tokens.

    `adapter` must change with the adapter's weights. `salt` keeps tenants apart.
    """

    def __init__(
        self,
        layout: Layout,
        tokens: Any,
        *,
        adapter: Key | None = None,
        salt: Key | None = None,
        media: Iterable[Media] = (),
    ) -> None:
        self._native = _native.Prompt(
            layout._native,
            tokens,
            "" if adapter is None else adapter,
            "" if salt is None else salt,
            media,
        )

    def __len__(self) -> int:
        return len(self._native)

    def keys(self, group: int = 0, shard: int = 0) -> list[bytes]:
        """The keys of its whole blocks, as `store.blocks()` has them."""
        return self._native.keys(group, shard)


class Pages:
    """One rank's cache: for each group, a tensor for each layer, shaped `[pages, *page_shape]`.

    Any strides work. A page is stored in the row-major order of its axes, so permuting them into
    the order of memory gives the fastest copies. `shard` is this rank's part of the sharded
    groups, or a list with one number for each group.
    """

    def __init__(
        self, layout: Layout, tensors: Sequence[Sequence[Memory]], shard: int | Sequence[int] = 0
    ) -> None:
        for group, of_group in zip(layout.groups, tensors, strict=False):
            for tensor in of_group:
                _check_dtype(group, tensor)
        if isinstance(shard, int):
            shard = [shard if group.shards > 1 else 0 for group in layout.groups]
        self._native = _native.Pages(layout._native, tensors, shard)


def _check_dtype(group: Group, tensor: Memory) -> None:
    # Integers of the right size may stand in for a type that the framework lacks.
    dtype = str(getattr(tensor, "dtype", "")).removeprefix("torch.")
    if "float" in dtype and dtype != group.dtype:
        raise InvalidArgument(f"group {group.name!r} is {group.dtype}, but a tensor is {dtype}")


class LeasedPrefix(Lease):
    """A lease on the first `tokens` of a prompt."""

    def __init__(self, leased: tuple[int, _native.Lease]) -> None:
        self.tokens, native = leased
        super().__init__(native)


class Cache:
    """The KV blocks in one namespace of a store.

    `page_tables` has, for each group, the page of each block from the prompt's first token on.
    """

    def __init__(self, store: Store) -> None:
        self._store = store  # Keeps an embedded node running.
        self._client = store._client
        self._running = store._running

    def match(self, prompt: Prompt, *, timeout: float | None = None) -> int:
        """The length of the longest prefix that every group has on every shard."""
        return _native.kv_match(self._client, prompt._native).run(timeout)

    def lease(
        self, prompt: Prompt, ttl: float = 30.0, *, timeout: float | None = None
    ) -> LeasedPrefix:
        """Match, and keep that prefix until it is loaded with `lease=`, or for `ttl` seconds."""
        return LeasedPrefix(_native.kv_lease(self._client, prompt._native, ttl).run(timeout))

    def submit_lease(
        self, prompt: Prompt, ttl: float = 30.0, *, timeout: float | None = None
    ) -> Job[LeasedPrefix]:
        task = _native.kv_lease(self._client, prompt._native, ttl)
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
        """Load from `start` up to the first missing block. Returns the token where that ends."""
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
        """Store the whole blocks that the store lacks. Returns the token up to which it has them.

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
