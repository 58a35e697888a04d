"""Describes an engine's KV cache: its layout, the block keys of a prompt, and its pages."""

import copy
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tiffin import _native
from tiffin._options import Key, Memory
from tiffin.errors import InvalidArgument


class Attention(enum.IntEnum):
    """The kind of attention, which determines the blocks that a sequence needs to resume."""

    FULL = 0  # All blocks. MLA and sparse indexers are full attention with other page shapes.
    SLIDING = 1  # The blocks of the last `window - 1` tokens.
    RECURRENT = 2  # The last block, which holds the state after its last token.
    CHUNKED = 3  # The blocks since the last multiple of `window`.


@dataclass(frozen=True)
class Canonical:
    """How one engine holds a group that is stored in the canonical form. Keys do not depend on it.

    `page_tokens` is the engine's block size, a multiple of the group's `block_tokens`.
    `stage_layers` counts the group's layers in each pipeline stage, and is empty for one stage.
    """

    page_tokens: int = 16
    stage_layers: Sequence[int] = ()


@dataclass(frozen=True)
class Group:
    """A set of layers whose pages have the same shape. A stored block holds one page per layer.

    `dtype` is the type's name in torch. `page_format` names anything else that affects the meaning
    of a page's bytes, such as axis order. `shards` is 1 if all ranks hold the same data.
    `context_shards` is the factor of `shards` that splits tokens instead of heads, and
    `block_tokens` counts a block's tokens across all context shards. Each pipeline `stage` has its
    own groups.

    With `canonical`, engines of different shapes share the group's blocks. `layers` then lists the
    layers of all stages, each shard is one KV head, and `page_shape` is `(block_tokens, width)`.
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
    canonical: Canonical | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.canonical, Canonical | None):
            raise InvalidArgument(f"canonical is {self.canonical!r}; give a kv.Canonical or None")
        try:
            object.__setattr__(self, "attention", Attention(self.attention))
        except ValueError:
            raise InvalidArgument(
                f"attention is {self.attention!r}; give a member of kv.Attention"
            ) from None


@dataclass(frozen=True)
class Media:
    """An image, audio clip or embedding that `length` placeholder tokens stand for.

    `id` is a digest of its content.
    """

    id: Key
    offset: int
    length: int


class Layout:
    """Describes an engine's KV cache. `model` and `revision` must uniquely identify the weights.

    A layout can be pickled and sent to other ranks.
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
        """Match lengths and the starts of transfers are multiples of this many tokens."""
        return self._native.alignment

    @property
    def digest(self) -> bytes:
        return self._native.digest

    def block_bytes(self, group: int) -> int:
        """Return the size of one block of `group`, on one shard and in all of its layers."""
        return self._native.block_bytes(group)

    def first_needed_block(self, group: int, tokens: int) -> int:
        """Return the first block that a sequence needs to resume after `tokens` tokens."""
        return self._native.first_needed_block(group, tokens)

    def shards_of(self, rank: int, tensor_parallel: int) -> list[int]:
        """Return each group's shard on `rank` of a stage, assuming adjacent ranks share heads."""
        return self._native.shards_of(rank, tensor_parallel)


class Prompt:
    """The block keys of a list or 1-D tensor of tokens.

    `adapter` must change with the adapter's weights. Prompts with different values of `salt` never
    share blocks.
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
        """Return this prompt followed by `tokens`. Only the new blocks are hashed."""
        longer = copy.copy(self)
        longer._native = self._native.extended(tokens)
        return longer

    def keys(
        self,
        group: int = 0,
        shard: int = 0,
        first: int = 0,
        *,
        locations: _native.Locations | None = None,
    ) -> list[bytes]:
        """Return the keys of the full blocks from block `first` on, for `store.blocks()`.

        Each pipeline stage stores its own layers of a canonical block, and these keys are the first
        stage's. With a lease's `locations`, that is the first stage of the engine that stored it.
        """
        return self._native.keys(group, shard, first, locations or _native.Locations())


class Pages:
    """One rank's KV cache: for each group, one `[pages, *page_shape]` tensor per layer.

    Pass None for a group of another pipeline stage. Any strides work. A page is stored in row-major
    order of its axes, so copies are fastest if the axes are permuted into their order in memory.
    `shard` is this rank's shard of every sharded group, or a list with one shard per group.

    `shared` is whether other ranks on this host load the same shard, for all groups or as a list.
    Blocks on other nodes are then read through the local node, and cross the network only once. By
    default, `load_plan` assumes this of a group with one shard, and `load` of no group.

    Ranks that hold the same shard can divide its saves, if they all make the same calls. `savers`
    then has a pair for each group: this rank's index among those ranks, and their number.

    A canonical group's tensors are `[pages, heads, tokens, width]`, for the layers of this rank's
    `stage`. Its `shard` is the number of their first head in the model.
    """

    def __init__(
        self,
        layout: Layout,
        tensors: Sequence[Sequence[Memory] | None],
        shard: int | Sequence[int] = 0,
        *,
        shared: bool | Sequence[bool | None] | None = None,
        stage: int = 0,
        savers: Sequence[tuple[int, int]] | None = None,
    ) -> None:
        by_group = [() if layers is None else layers for layers in tensors]
        for group, layers in zip(layout.groups, by_group, strict=False):
            for tensor in layers:
                _check_dtype(group, tensor)
        if isinstance(shard, int):
            shard = [shard if group.shards > 1 else 0 for group in layout.groups]
        if shared is None or isinstance(shared, bool):
            shared = [shared] * len(layout.groups)
        if savers is None:
            savers = [(0, 1)] * len(layout.groups)
        self._native = _native.Pages(layout._native, by_group, shard, shared, stage, savers)

    def mark(self) -> object:
        """Return a marker for `after=`: the work queued on the current GPU stream, or None."""
        return self._native.mark()


def _check_dtype(group: Group, tensor: Memory) -> None:
    # An integer tensor of the right element size may replace a dtype that the framework lacks.
    dtype = str(getattr(tensor, "dtype", "")).removeprefix("torch.")
    if "float" in dtype and dtype != group.dtype:
        raise InvalidArgument(f"group {group.name!r} is {group.dtype}, but a tensor is {dtype}")
