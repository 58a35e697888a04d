"""Defines the workload that every system runs: its keys, batches, bytes and verification."""

import ctypes
import mmap
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

MIB = 1 << 20
PAGE_BYTES = 16 << 10
LAYERS = 32
BLOCK_TOKENS = 16
REQUEST_BLOCKS = 128
BATCH_BYTES = 32 * MIB
BATCH_VALUES = 1024
CALLS_PER_TIMING = 64

libc = ctypes.CDLL(None)
libc.memcmp.argtypes = libc.memcpy.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MADV_COLLAPSE = 25

# Buffers are filled with this repeating random pattern. Its length is prime, so no two values are
# equal. It fits in the CPU's cache, so every byte can be verified at memory speed.
_PERIOD = 262_147
_PATTERN = memoryview(bytearray(2 * random.Random(0).randbytes(_PERIOD)))


def check(condition: object, what: str) -> None:
    if not condition:
        raise RuntimeError(what)


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def allocate(size: int) -> memoryview:
    block = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    libc.madvise(address_of(block), size, mmap.MADV_HUGEPAGE)
    ctypes.memset(address_of(block), 0, size)
    return block


def adopt(address: int, size: int) -> memoryview:
    """Wrap memory that a peer allocated. Like other buffers, it gets huge pages if possible."""
    ctypes.memset(address, 0, size)
    libc.madvise(address, size, _MADV_COLLAPSE)
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def split(items: Any, count: int) -> list[Any]:
    return [items[at : at + count] for at in range(0, len(items), count)]


class Batch(NamedTuple):
    keys: list[str]
    views: list[memoryview]
    addresses: list[int]
    sizes: list[int]


class Request(NamedTuple):
    tokens: list[int]
    blocks: list[int]


class Client:
    """One client process of a system under test.

    A round calls `fill`, `put`, `wipe`, `get`, `verify` and `clear`, and only `put` and `get` are
    timed. Plain values are contiguous in one region. Paged KV has a region for each layer, and
    requests of 2,048 tokens on shuffled pages.
    """

    heavy_imports: ClassVar[Sequence[str]] = ()  # Imported once, before the clients are forked.
    number = 0
    regions: list[memoryview]
    exists: Callable[[str], object]

    def prepare(self, number: int, size: int, value_bytes: int, paged: bool) -> None:
        self.number, self.size, self.value_bytes, self.paged = number, size, value_bytes, paged
        self.regions = self.allocate_regions()
        self._views = [] if paged else split(self.regions[0], value_bytes)

    def allocate_regions(self) -> list[memoryview]:
        return self.as_regions(allocate(self.size))

    def as_regions(self, memory: memoryview) -> list[memoryview]:
        return split(memory, self.size // (LAYERS if self.paged else 1))

    def release(self) -> None:
        self.regions, self._views, self.batches = [], [], list[Batch]()

    def fill(self, round_number: int) -> None:
        self.begin(round_number)
        for address, pattern, size in self._chunks():
            libc.memcpy(address, pattern, size)

    def begin(self, round_number: int) -> None:
        """Choose the keys and the pattern offset of a round. Both differ between rounds."""
        self.round_number = round_number
        generator = random.Random(f"{self.number} {round_number}")
        self._pattern_offset = generator.randrange(_PERIOD)
        count = min(BATCH_VALUES, BATCH_BYTES // self.value_bytes)
        keys = split([self.key(at) for at in range(len(self._views))], count)
        self.batches = [
            Batch(names, views, list(map(address_of, views)), [self.value_bytes] * len(views))
            for names, views in zip(keys, split(self._views, count), strict=True)
        ]
        blocks = list(range(self.size // LAYERS // PAGE_BYTES if self.paged else 0))
        generator.shuffle(blocks)
        self.requests = [
            Request(generator.choices(range(50_000), k=len(part) * BLOCK_TOKENS), part)
            for part in split(blocks, REQUEST_BLOCKS)
        ]

    def key(self, position: int) -> str:
        return f"model@{self.number:08x}@{self.round_number:x}@{position:016x}"

    def put(self) -> None:
        raise NotImplementedError

    def wipe(self) -> None:
        for region in self.regions:
            ctypes.memset(address_of(region), 0, len(region))

    def get(self) -> None:
        raise NotImplementedError

    def verify(self) -> None:
        wrong = any(libc.memcmp(*chunk) for chunk in self._chunks())
        check(not wrong, "the bytes that were read differ from those that were written")

    def clear(self) -> None:
        """Remove this round's values from the system."""

    def get_each(self, keys: list[str], slots: Batch) -> Sequence[Any]:
        """Get each key with a call of its own. The returned values may be views of `slots`."""
        raise NotImplementedError

    def time_single_calls(self, step: str, seconds: float) -> float:
        """Return the mean microseconds of one "exists" or "get" of a random stored value."""
        slots = Batch(*(column[:CALLS_PER_TIMING] for column in self.batches[0]))  # type: ignore[arg-type]
        elapsed, calls, until = 0.0, 0, time.monotonic() + seconds
        while calls == 0 or time.monotonic() < until:
            chosen = random.choices(range(len(self._views)), k=len(slots.keys))
            keys = list(map(self.key, chosen))
            started = time.perf_counter()
            found: Sequence[Any] = (
                self.get_each(keys, slots) if step == "get" else list(map(self.exists, keys))
            )
            elapsed += time.perf_counter() - started
            calls += len(keys)
            for position, value in zip(chosen, found, strict=True):
                at = (self._pattern_offset + position * self.value_bytes) % _PERIOD
                expected = bytes(_PATTERN[at : at + self.value_bytes]) if step == "get" else 1
                check((bytes(value) if step == "get" else value) == expected, f"a wrong {step}")
        return elapsed / calls * 1e6

    def _chunks(self) -> list[tuple[int, int, int]]:
        """Split the regions into (address, address of the expected pattern, length) chunks."""
        return [
            (
                address_of(region) + at,
                address_of(_PATTERN) + (self._pattern_offset + layer * len(region)) % _PERIOD,
                min(_PERIOD, len(region) - at),
            )
            for layer, region in enumerate(self.regions)
            for at in range(0, len(region), _PERIOD)
        ]

    def pages_of(self, block: int) -> list[int]:
        return [address_of(layer) + block * PAGE_BYTES for layer in self.regions]
