"""An engine's memory for KV, divided among the kinds of attention that its model has."""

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
    """Groups with the same attention, window and block size. They share page numbers."""

    groups: tuple[int, ...]
    attention: Attention
    window: int  # The most tokens that it sees: at most the longest sequence.
    block_tokens: int
    page_bytes: int  # Of all its groups, on one rank.
    share: float
    pages: int


class Pools(Sequence[Pool]):
    """The pools that `memory` allows on each rank, the smallest window first.

    If a sequence of `max_tokens` would not fit, `max_tokens` ends up less and the windows are
    clamped to it. `split` is "demand" (the most sequences of `typical_tokens` fit), "window" (by
    window times bytes), "equal", or a share for each pool. `extra_tokens` are slots that a step may
    write after its last token, and `draft_tokens` the most that a step speculates on.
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
        """The longest sequence."""
        return self._native.max_tokens

    @property
    def bytes(self) -> int:
        """What the pools take together: never more than `memory`."""
        return self._native.bytes

    @property
    def available_tokens(self) -> int:
        """As `BlockManager.available_tokens`, with every page free."""
        return self._native.available_tokens

    def sequences(self, tokens: int) -> int:
        """How many sequences of that length fit together, if they share nothing."""
        return self._native.sequences(tokens)

    def tensor_shape(self, group: int) -> tuple[int, ...]:
        """What the engine allocates for each of a group's layers."""
        for pool in self._pools:
            if group in pool.groups:
                return (pool.pages, *self.layout.groups[group].page_shape)
        raise InvalidArgument(f"the layout has no group {group!r}")
