"""Builds self-verifying values, and tracks which of them have been removed or replaced."""

import ctypes
import hashlib
import random
import time
from multiprocessing.sharedctypes import RawArray

KEYS = 400  # In each namespace.
HEAD_BYTES = 16
MAX_BYTES = 8 << 20
MAX_UNCONFIRMED = 256

_NOISE = memoryview(random.Random(0).randbytes(MAX_BYTES + (1 << 20)))


def value_parts(namespace, key, stamp, size):
    """Returns a header (the stamp and a digest of the arguments) and noise chosen by the digest."""
    digest = hashlib.blake2b(f"{namespace} {key} {stamp} {size}".encode(), digest_size=8).digest()
    start = int.from_bytes(digest, "little") % (len(_NOISE) - MAX_BYTES)
    return [stamp.to_bytes(8, "little") + digest, _NOISE[start : start + size - HEAD_BYTES]]


def verified_stamp(namespace, key, value):
    stamp = int.from_bytes(value[:8], "little")
    is_exact = b"".join(value_parts(namespace, key, stamp, len(value))) == bytes(value)
    assert is_exact, f"wrong bytes in {namespace}/{key}, a value of {len(value)}"
    return stamp


def new_stamp():
    return time.monotonic_ns()


class MinStamps:
    """For a namespace with one writer, the lowest stamp that each key may still have.

    It is in shared memory, so all processes see it and it survives a killed writer.
    """

    def __init__(self):
        self.lowest = RawArray(ctypes.c_uint64, KEYS)
        # A put that failed, or whose writer died, may take effect later.
        self.unconfirmed = RawArray(ctypes.c_uint64, MAX_UNCONFIRMED)

    def begin_put(self, stamp):
        self.unconfirmed[min(range(MAX_UNCONFIRMED), key=self.unconfirmed.__getitem__)] = stamp

    def confirm_put(self, stamp):
        self.unconfirmed[self.unconfirmed[:].index(stamp)] = 0

    def raise_to(self, keys, stamp):
        for key in keys:
            self.lowest[key] = stamp
