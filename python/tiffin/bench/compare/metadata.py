"""Fills a node with small objects, and measures its memory overhead per object."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import tiffin
from tiffin.bench.figures import require
from tiffin.bench.node import running_node

KEY_BYTES = 16
VALUE = bytes(64)
CHAIN_BLOCKS = 100
BATCH = 50_000


def resident_bytes_outside_arena(pid: int) -> int:
    """Return the resident memory outside the arena, including the index and client tables."""
    mappings = re.split(r"\n(?=[0-9a-f]+-[0-9a-f]+ )", Path(f"/proc/{pid}/smaps").read_text())
    return 1024 * sum(
        int(kib)
        for mapping in mappings
        if "tiffin-arena" not in mapping
        for kib in re.findall(r"^Rss:\s+(\d+)", mapping, re.MULTILINE)
    )


def key_of(number: int) -> bytes:
    return number.to_bytes(KEY_BYTES, "big")


@contextlib.contextmanager
def filled_node(
    program: str, objects: int, chained: bool = False
) -> Iterator[tuple[tiffin.Store, float]]:
    """Yield a store with `objects` values, and the bytes each costs beyond its key and value."""
    # The spare capacity lets callers overwrite values without causing evictions.
    capacity, flags = (objects + BATCH) * len(VALUE), ("--max-objects", str(objects + BATCH))
    with running_node(program, capacity, *flags) as node, tiffin.connect(node.address, 60) as named:
        store = named.blocks() if chained else named
        pid = store.stats()["pid"]
        before = resident_bytes_outside_arena(pid)
        for start in range(0, objects, BATCH):
            keys = list(map(key_of, range(start, min(objects, start + BATCH))))
            parents = [
                keys[n - 1] if n % CHAIN_BLOCKS else None for n in range(len(keys) * chained)
            ]
            store.put_many(keys, [VALUE] * len(keys), parents=parents or None)
            store.get_many(keys)
        require(store.stats()["objects"] == objects, "the node did not keep all objects")
        yield store, (resident_bytes_outside_arena(pid) - before) / objects - KEY_BYTES
