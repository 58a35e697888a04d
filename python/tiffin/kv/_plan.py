"""Transfers that a scheduler plans, and that its ranks carry out."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tiffin import _native
from tiffin._options import count
from tiffin.kv._layout import Prompt


class Plan:
    """Some blocks and their pages, for any rank. It can be pickled, and has no tokens in it."""

    def __init__(self, native: _native.Plan) -> None:
        self._native = native

    @staticmethod
    def for_load(
        prompt: Prompt, page_tables: Sequence[Any], *, start: int = 0, stop: int | None = None
    ) -> "Plan":
        """What a sequence that could go on at `start` needs in order to go on at `stop`."""
        transfer = _native.Transfer(page_tables, start, stop)
        return Plan(_native.Plan.for_load(prompt._native, transfer))

    @staticmethod
    def for_save(
        prompt: Prompt, page_tables: Sequence[Any], *, start: int = 0, stop: int | None = None
    ) -> "Plan":
        """All whole blocks that have a page. A group whose table is None is left out."""
        transfer = _native.Transfer(page_tables, start, stop)
        return Plan(_native.Plan.for_save(prompt._native, transfer))

    @staticmethod
    def joined(plans: Iterable["Plan"]) -> "Plan":
        return Plan(_native.Plan.joined([plan._native for plan in plans]))

    def __len__(self) -> int:
        return len(self._native)

    @property
    def pages(self) -> list[int]:
        """The page of each block. Groups in lockstep name the same ones."""
        return self._native.pages()


class Moved(NamedTuple):
    failed_pages: list[int]  # Whose blocks were missing, or found no room.
    copied_bytes: int


class LayerProgress:
    """Lets another thread use the first layers of one load while the rest are being copied."""

    def __init__(self) -> None:
        self._native = _native.LayerProgress()

    @property
    def is_assured(self) -> bool:
        """Whether all blocks are held in memory, so that only a failing GPU can stop the load.

        It stays False for a load that lacks a block, or is too large to hold at once.
        """
        return self._native.is_assured()

    def wait_for(self, layer: int) -> None:
        """For an assured load: return once the layers up to this number are in their pages."""
        self._native.wait_for(count(layer, "layer"))
