"""Transfers that a scheduler plans and its ranks execute."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tiffin import _native
from tiffin._handles import Lease
from tiffin._options import count
from tiffin.kv._layout import Prompt

_TIERS = ("memory", "disk", "remote", "object_store")


class LeasedPrefix(Lease):
    """A lease on the first `tokens` of a prompt. `locations` says where its blocks were found.

    With `object_store="prefetch"`, `pending_tokens` is the length of a hit still being read.
    `tiers` has the hit's tokens by where they were found, nearest first. `miss_reason` says why it
    is no longer: "evicted", "removed", "lost" or "absent". It is empty if nothing is missing.
    """

    def __init__(
        self, leased: tuple[int, _native.Lease, _native.Locations, int, tuple[int, ...], str]
    ) -> None:
        self.tokens, native, self.locations, self.pending_tokens, by_tier, self.miss_reason = leased
        self.tiers = {tier: tokens for tier, tokens in zip(_TIERS, by_tier, strict=True) if tokens}
        super().__init__(native)


def locations_of(lease: Lease | int | None) -> _native.Locations:
    return lease.locations if isinstance(lease, LeasedPrefix) else _native.Locations()


class Plan:
    """A list of blocks and their pages, valid on any rank. It is picklable and holds no tokens."""

    def __init__(self, native: _native.Plan) -> None:
        self._native = native

    @staticmethod
    def for_load(
        prompt: Prompt,
        page_tables: Sequence[Any],
        *,
        start: int = 0,
        stop: int | None = None,
        lease: LeasedPrefix | None = None,
    ) -> "Plan":
        """Plan the load that lets a sequence resume at `stop` instead of `start`.

        With the prompt's `lease`, the plan carries the nodes that have its blocks, so that the
        ranks need not look them up. Without it, the ranks also miss the canonical blocks that an
        engine with other pipeline stages stored.
        """
        transfer = _native.Transfer(page_tables, start, stop)
        return Plan(_native.Plan.for_load(prompt._native, transfer, locations_of(lease)))

    @staticmethod
    def for_save(
        prompt: Prompt, page_tables: Sequence[Any], *, start: int = 0, stop: int | None = None
    ) -> "Plan":
        """Plan the save of all full blocks that have a page. Skip groups whose table is None."""
        transfer = _native.Transfer(page_tables, start, stop)
        return Plan(_native.Plan.for_save(prompt._native, transfer))

    @staticmethod
    def joined(plans: Iterable["Plan"]) -> "Plan":
        """Merge several plans. The result carries no locations."""
        return Plan(_native.Plan.joined([plan._native for plan in plans]))

    def __len__(self) -> int:
        return len(self._native)

    @property
    def pages(self) -> list[int]:
        """The page of each block. Groups in the same pool list the same page numbers."""
        return self._native.pages()


class Moved(NamedTuple):
    failed_pages: list[int]  # Pages whose blocks were missing, or did not fit in the store.
    copied_bytes: int


class LayerProgress:
    """Lets another thread use the first layers of a load while later layers are being copied."""

    def __init__(self) -> None:
        self._native = _native.LayerProgress()

    @property
    def is_assured(self) -> bool:
        """Whether all blocks are referenced in memory, so that only a GPU failure can stop the
        load.

        It stays False if a block is missing, or if the load is too large to keep in memory at once.
        """
        return self._native.is_assured()

    def wait_for(self, layer: int) -> None:
        """Block until an assured load has filled the pages of all layers up to `layer`."""
        self._native.wait_for(count(layer, "layer"))
