"""Values that prove themselves, and the record of which ones have been replaced."""

import ctypes
import hashlib
import random
import time
from multiprocessing.sharedctypes import RawArray

KEYS = 400  # In each namespace.
HEAD_BYTES = 16
MAX_BYTES = 8 << 20
DOUBTS = 256

_NOISE = memoryview(random.Random(0).randbytes(MAX_BYTES + (1 << 20)))


def pieces(space, key, stamp, size):
    """The stamp, a digest of all four arguments, and the stretch of noise that it picks."""
    digest = hashlib.blake2b(f"{space} {key} {stamp} {size}".encode(), digest_size=8).digest()
    start = int.from_bytes(digest, "little") % (len(_NOISE) - MAX_BYTES)
    return [stamp.to_bytes(8, "little") + digest, _NOISE[start : start + size - HEAD_BYTES]]


def verified_stamp(space, key, value):
    stamp = int.from_bytes(value[:8], "little")
    is_exact = b"".join(pieces(space, key, stamp, len(value))) == bytes(value)
    assert is_exact, f"wrong bytes in {space}/{key}, a value of {len(value)}"
    return stamp


def new_stamp():
    return time.monotonic_ns()


class Floors:
    """For a namespace with one writer, the lowest stamp that each key may still have.

    All processes share it, and it outlives a writer that is killed.
    """

    def __init__(self):
        self.lowest = RawArray(ctypes.c_uint64, KEYS)
        # A put that failed, or whose writer died, may take effect later.
        self.doubts = RawArray(ctypes.c_uint64, DOUBTS)

    def doubt(self, stamp):
        self.doubts[min(range(DOUBTS), key=self.doubts.__getitem__)] = stamp

    def settle(self, stamp):
        self.doubts[self.doubts[:].index(stamp)] = 0

    def lift(self, keys, stamp):
        for key in keys:
            self.lowest[key] = stamp
