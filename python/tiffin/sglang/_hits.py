"""Computes which prefixes can be restored from the stored pages of a hybrid model's pools."""

from collections.abc import Sequence

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer

import tiffin


def count_leading(present: Sequence[bool]) -> int:
    return present.index(False) if False in present else len(present)


def is_required(transfer: PoolTransfer) -> bool:
    """Whether a prefix is useless without this pool's pages."""
    return bool(transfer.hit_policy != PoolHitPolicy.BLOCK_GROUPS)


def servable_lengths(transfer: PoolTransfer, present: Sequence[bool]) -> list[int]:
    """The prefix lengths for which the pool has the pages that it needs, in ascending order."""
    if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
        return list(range(1, count_leading(present) + 1))
    ends = []
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        run, window = 0, _window(transfer)
        for end, is_present in enumerate(present, 1):
            run = run + 1 if is_present else 0
            if run >= min(window, end):
                ends.append(end)
        return ends
    block, group = _block_and_group(transfer)
    for end in range(block, len(present) + 1, block):
        if not all(present[end - group : end]):
            break
        ends.append(end)
    return ends


def pages_read(transfer: PoolTransfer, end: int) -> Sequence[int]:
    """The pages that restoring a prefix of this length reads from the pool."""
    if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
        return range(end)
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        return range(max(0, end - _window(transfer)), end)
    block, group = _block_and_group(transfer)
    return [page for stop in range(block, end + 1, block) for page in range(stop - group, stop)]


def _window(transfer: PoolTransfer) -> int:
    return len(transfer.keys or ()) or 1


def _block_and_group(transfer: PoolTransfer) -> tuple[int, int]:
    if transfer.hit_policy != PoolHitPolicy.BLOCK_GROUPS:
        raise tiffin.InvalidArgument(
            f"Tiffin does not support the hit policy {transfer.hit_policy!r}; install SGLang 1.0, "
            "or a later Tiffin"
        )
    block = max(1, transfer.block_pages)
    return block, min(block, max(1, transfer.group_pages))
