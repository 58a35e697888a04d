"""The work that every system gets: its keys, its batches, its bytes, and the check of them."""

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
CALLS_AT_ONCE = 64

libc = ctypes.CDLL(None)
libc.memcmp.argtypes = libc.memcpy.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MADV_COLLAPSE = 25

# Memory holds this noise over and over. Its length is prime, so no two values are alike, and it
# stays in the CPU's cache, so every byte can be checked at the speed of memory.
_PERIOD = 262_147
_NOISE = memoryview(bytearray(2 * random.Random(0).randbytes(_PERIOD)))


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
    """Memory that a peer allocated, on huge pages like the others', where the host allows."""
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
    """One process's side of a system. A round is `fill`, `put`, `wipe`, `get`, `verify`, `clear`.

    Only `put` and `get` are timed. Values lie side by side in `regions`. Paged KV has a region for
    each layer, and requests of 2,048 tokens on shuffled pages.
    """

    heavy_imports: ClassVar[Sequence[str]] = ()  # Made once, for all the clients of a team.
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

    def fill(self, turn: int) -> None:
        self.begin(turn)
        for address, noise, size in self._stretches():
            libc.memcpy(address, noise, size)

    def begin(self, turn: int) -> None:
        """Each turn has keys and bytes of its own."""
        self.turn = turn
        generator = random.Random(f"{self.number} {turn}")
        self._phase = generator.randrange(_PERIOD)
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
        return f"model@{self.number:08x}@{self.turn:x}@{position:016x}"

    def put(self) -> None:
        raise NotImplementedError

    def wipe(self) -> None:
        for region in self.regions:
            ctypes.memset(address_of(region), 0, len(region))

    def get(self) -> None:
        raise NotImplementedError

    def verify(self) -> None:
        wrong = any(libc.memcmp(*stretch) for stretch in self._stretches())
        check(not wrong, "the bytes that were read differ from those that were written")

    def clear(self) -> None:
        """Remove this turn's values."""

    def get_each(self, keys: list[str], slots: Batch) -> Sequence[Any]:
        """One call for each key. Returns the values, which may be in `slots`."""
        raise NotImplementedError

    def time_single_calls(self, step: str, seconds: float) -> float:
        """Microseconds for one "exists" or "get" of a random value that was put."""
        slots = Batch(*(column[:CALLS_AT_ONCE] for column in self.batches[0]))  # type: ignore[arg-type]
        spent, calls, until = 0.0, 0, time.monotonic() + seconds
        while calls == 0 or time.monotonic() < until:
            chosen = random.choices(range(len(self._views)), k=len(slots.keys))
            keys = list(map(self.key, chosen))
            started = time.perf_counter()
            found: Sequence[Any] = (
                self.get_each(keys, slots) if step == "get" else list(map(self.exists, keys))
            )
            spent += time.perf_counter() - started
            calls += len(keys)
            for position, value in zip(chosen, found, strict=True):
                at = (self._phase + position * self.value_bytes) % _PERIOD
                expected = bytes(_NOISE[at : at + self.value_bytes]) if step == "get" else 1
                check((bytes(value) if step == "get" else value) == expected, f"a wrong {step}")
        return spent / calls * 1e6

    def _stretches(self) -> list[tuple[int, int, int]]:
        """All of the memory, as addresses, each with that of its noise and their length."""
        return [
            (
                address_of(region) + at,
                address_of(_NOISE) + (self._phase + layer * len(region)) % _PERIOD,
                min(_PERIOD, len(region) - at),
            )
            for layer, region in enumerate(self.regions)
            for at in range(0, len(region), _PERIOD)
        ]

    def pages_of(self, block: int) -> list[int]:
        return [address_of(layer) + block * PAGE_BYTES for layer in self.regions]
