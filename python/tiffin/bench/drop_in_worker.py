"""One client of `mooncake.store`, whichever package gives it. It imports nothing of Tiffin's.

Each line of its input names a step and a round. It answers with the seconds and a checksum.
"""

import ctypes
import importlib
import json
import mmap
import random
import sys
import time
import zlib
from collections.abc import Callable

VALUE_BYTES = 1 << 20
BATCH = 32
LOOKUPS = 4096


class Worker:
    def __init__(self, master: str, segment_bytes: int, buffer_bytes: int) -> None:
        self.store = importlib.import_module("mooncake.store").MooncakeDistributedStore()
        given = ("127.0.0.1", "P2PHANDSHAKE", segment_bytes, 16 << 20, "tcp", "", master)
        _check(self.store.setup(*given) == 0, "setup")
        self.count = buffer_bytes // VALUE_BYTES
        self.buffer = mmap.mmap(-1, max(buffer_bytes, 1), flags=mmap.MAP_PRIVATE)
        noise = random.randbytes(VALUE_BYTES)
        for _ in range(self.count):
            self.buffer.write(noise)
        self.base = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))
        _check(self.store.register_buffer(self.base, len(self.buffer)) == 0, "register_buffer")

    def put(self, turn: int) -> float:
        for number in range(self.count):
            self.buffer.seek(number * VALUE_BYTES)
            self.buffer.write(random.randbytes(16))
        return self._move(self.store.batch_put_from, turn, 0)

    def get(self, turn: int) -> float:
        return self._move(self.store.batch_get_into, turn, VALUE_BYTES)

    def hit(self, turn: int) -> float:
        return self._look(turn, 1)

    def miss(self, turn: int) -> float:
        return self._look(-1 - turn, 0)

    def clear(self, turn: int) -> float:
        _check(self.store.remove_all(True) == self.count, f"remove_all in round {turn}")
        return 0

    def _keys(self, turn: int) -> list[str]:
        return [f"model@1@0@{turn}-{number:016x}@bfloat16" for number in range(self.count)]

    def _move(self, call: Callable[..., list[int]], turn: int, success: int) -> float:
        keys = self._keys(turn)
        starts = [self.base + number * VALUE_BYTES for number in range(self.count)]
        batches = [
            (keys[at : at + BATCH], starts[at : at + BATCH], [VALUE_BYTES] * BATCH)
            for at in range(0, self.count, BATCH)
        ]
        began = time.perf_counter()
        results = [call(*batch) for batch in batches]
        seconds = time.perf_counter() - began
        _check(all(result == [success] * BATCH for result in results), "a batch")
        return seconds

    def _look(self, turn: int, expected: int) -> float:
        keys, is_exist = random.choices(self._keys(turn), k=LOOKUPS), self.store.is_exist
        began = time.perf_counter()
        results = [is_exist(key) for key in keys]
        seconds = time.perf_counter() - began
        _check(set(results) == {expected}, "is_exist")
        return seconds


def _check(condition: bool, what: str) -> None:
    if not condition:
        sys.exit(f"{what} failed")


def main() -> None:
    worker = Worker(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    print("null", flush=True)
    for line in sys.stdin:
        step, turn = line.split()
        seconds = getattr(worker, step)(int(turn))
        checksum = zlib.crc32(worker.buffer) if step in ("put", "get") else 0
        print(json.dumps([seconds, checksum]), flush=True)
    worker.store.close()


if __name__ == "__main__":
    main()
