"""What an engine's cache looks like, what names its blocks, and where its pages are."""

import copy
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tiffin import _native
from tiffin._options import Key, Memory
from tiffin.errors import InvalidArgument


class Attention(enum.IntEnum):
    """Which blocks a sequence needs in order to go on."""

    FULL = 0  # All. MLA and a sparse indexer are full attention with pages of another shape.
    SLIDING = 1  # Those of the last `window - 1` tokens.
    RECURRENT = 2  # The last. A block is the state after its last token.
    CHUNKED = 3  # Those since the last multiple of `window`.


@dataclass(frozen=True)
class Group:
    """Layers whose pages have one shape. A stored block holds one page of each.

    `dtype` is torch's name for it. `page_format` names whatever else decides the meaning of a
    page's bytes, such as the order of its axes. `shards` is 1 if all ranks hold the same.
    `context_shards` is its factor that splits tokens rather than heads, and `block_tokens` counts
    the tokens on all of those together. Each `stage` of a pipeline has groups of its own.
    """

    name: str
    layers: Sequence[int]
    dtype: str
    page_shape: Sequence[int]
    block_tokens: int = 16
    page_format: str = ""
    shards: int = 1
    attention: Attention = Attention.FULL
    window: int = 0
    context_shards: int = 1
    stage: int = 0

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "attention", Attention(self.attention))
        except ValueError:
            raise InvalidArgument(
                f"attention is {self.attention!r}; give a member of kv.Attention"
            ) from None


@dataclass(frozen=True)
class Media:
    """An image, sound or embedding behind `length` tokens. `id` is a digest of its content."""

    id: Key
    offset: int
    length: int


class Layout:
    """What an engine's cache looks like. `model` and `revision` must tell all weights apart.

    It can be pickled, to hand it to other ranks.
    """

    def __init__(self, model: Key, groups: Iterable[Group], revision: Key = "") -> None:
        self.model = model
        self.groups = tuple(groups)
        self.revision = revision
        self._native = _native.Layout(model, revision, self.groups)

    def __reduce__(self) -> tuple[type["Layout"], tuple[object, ...]]:
        return Layout, (self.model, self.groups, self.revision)

    @property
    def alignment(self) -> int:
        """Matches, and the starts of transfers, are multiples of this many tokens."""
        return self._native.alignment

    @property
    def digest(self) -> bytes:
        return self._native.digest

    def block_bytes(self, group: int) -> int:
        """The size of a stored block, on one shard."""
        return self._native.block_bytes(group)

    def first_needed_block(self, group: int, tokens: int) -> int:
        """The first block that a sequence needs in order to go on after `tokens`."""
        return self._native.first_needed_block(group, tokens)

    def shards_of(self, rank: int, tensor_parallel: int) -> list[int]:
        """For each group, the shard that a rank of a stage holds, if neighbours share heads."""
        return self._native.shards_of(rank, tensor_parallel)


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
        self._native = _native.Prompt(layout._native, tokens, adapter, salt, media)

    def __len__(self) -> int:
        return len(self._native)

    def extended(self, tokens: Any) -> "Prompt":
        """The same, followed by `tokens`. Only the new blocks are hashed."""
        longer = copy.copy(self)
        longer._native = self._native.extended(tokens)
        return longer

    def keys(self, group: int = 0, shard: int = 0, first: int = 0) -> list[bytes]:
        """The keys of its whole blocks from `first` on, as `store.blocks()` has them."""
        return self._native.keys(group, shard, first)


class Pages:
    """One rank's cache: for each group, a tensor for each layer, shaped `[pages, *page_shape]`.

    A group of another pipeline stage has None. Any strides work. A page is stored in the row-major
    order of its axes, so permuting them into the order of memory gives the fastest copies. `shard`
    is this rank's part of the sharded groups, or a list with one number for each group.
    """

    def __init__(
        self,
        layout: Layout,
        tensors: Sequence[Sequence[Memory] | None],
        shard: int | Sequence[int] = 0,
    ) -> None:
        held = [() if of_group is None else of_group for of_group in tensors]
        for group, of_group in zip(layout.groups, held, strict=False):
            for tensor in of_group:
                _check_dtype(group, tensor)
        if isinstance(shard, int):
            shard = [shard if group.shards > 1 else 0 for group in layout.groups]
        self._native = _native.Pages(layout._native, held, shard)

    def mark(self) -> object:
        """Stands for the work that the pages' GPU has been given so far, on the current stream."""
        return self._native.mark()


def _check_dtype(group: Group, tensor: Memory) -> None:
    # Integers of the right size may stand in for a type that the framework lacks.
    dtype = str(getattr(tensor, "dtype", "")).removeprefix("torch.")
    if "float" in dtype and dtype != group.dtype:
        raise InvalidArgument(f"group {group.name!r} is {group.dtype}, but a tensor is {dtype}")
