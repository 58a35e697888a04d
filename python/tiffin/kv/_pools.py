"""Divides an engine's KV memory into page pools, one for each kind of attention in its model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tiffin import _native
from tiffin._options import size_in_bytes
from tiffin.errors import InvalidArgument
from tiffin.kv._layout import Attention, Layout

_SPLITS = ("demand", "window", "equal")  # In the order of kv::Split.


@dataclass(frozen=True)
class Pool:
    """The pages of groups with the same attention, window and block size, which share numbers."""

    groups: tuple[int, ...]
    attention: Attention
    window: int  # The attention window in tokens, capped at the longest sequence.
    block_tokens: int
    page_bytes: int  # Summed over the pool's groups, on one rank.
    share: float
    pages: int


class Pools(Sequence[Pool]):
    """The pools that fit in `memory` on each rank, by increasing window.

    If a sequence of `max_tokens` would not fit, `max_tokens` is lowered and the windows are capped
    at it. `split` is "demand" (fit the most sequences of `typical_tokens`), "window" (in proportion
    to window times bytes per token), "equal", or a list of each pool's fraction. `extra_tokens` is
    the number of slots that a step may write after its last token, and `draft_tokens` is the most
    draft tokens in one step.
    """

    def __init__(
        self,
        layout: Layout,
        memory: int | str,
        *,
        max_tokens: int | None = None,
        typical_tokens: int | None = None,
        extra_tokens: int = 0,
        draft_tokens: int = 0,
        split: Literal["demand", "window", "equal"] | Sequence[float] = "demand",
    ) -> None:
        if isinstance(split, str) and split not in _SPLITS:
            raise InvalidArgument(f"split is {split!r}; give one of {_SPLITS}, or a list of shares")
        self.layout = layout
        self._native = _native.Pools(
            layout._native,
            size_in_bytes(memory, "memory"),
            max_tokens,
            typical_tokens,
            extra_tokens,
            draft_tokens,
            _SPLITS.index(split) if isinstance(split, str) else 0,
            [] if isinstance(split, str) else list(split),
        )
        self._pools = tuple(
            Pool(tuple(groups), Attention(attention), *rest)
            for groups, attention, *rest in self._native.pools()
        )

    def __len__(self) -> int:
        return len(self._pools)

    def __getitem__(self, number: int) -> Pool:  # type: ignore[override]
        return self._pools[number]

    @property
    def max_tokens(self) -> int:
        """The length of the longest sequence that the pools support."""
        return self._native.max_tokens

    @property
    def bytes(self) -> int:
        """The total size of the pools, which never exceeds `memory`."""
        return self._native.bytes

    @property
    def available_tokens(self) -> int:
        """The value of `BlockManager.available_tokens` when every page is free."""
        return self._native.available_tokens

    def sequences(self, tokens: int) -> int:
        """Return how many sequences of `tokens` fit at once, if they share no blocks."""
        return self._native.sequences(tokens)

    def tensor_shape(self, group: int) -> tuple[int, ...]:
        """Return the shape of the tensor that the engine allocates for each layer of `group`."""
        for pool in self._pools:
            if group in pool.groups:
                return (pool.pages, *self.layout.groups[group].page_shape)
        raise InvalidArgument(f"the layout has no group {group!r}")
