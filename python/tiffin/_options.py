"""The types of the store's arguments, and the checks that convert them for the extension."""

import enum
from collections.abc import Iterable
from typing import Any, TypeAlias

from tiffin import _native
from tiffin.errors import InvalidArgument

Key: TypeAlias = str | bytes
Keys: TypeAlias = Iterable[Key]
# Anything with the buffer protocol or DLPack, on the host or a CUDA GPU, or a list of those.
Memory: TypeAlias = Any


class Pin(enum.IntEnum):
    """How strongly a value is protected from eviction.

    NONE: It is evicted as the eviction policy decides.
    SOFT: It is evicted only after unpinned values, until its `pin_ttl` has passed.
    HARD: It is never evicted, though it may move to disk.
    """

    NONE = 0
    SOFT = 1
    HARD = 2


def put_options(
    pin: Pin,
    pin_ttl: float | None,
    *,
    replicas: int = 1,
    overwrite: bool = False,
    atomic: bool = False,
    wait_for_room: bool = True,
) -> _native.PutOptions:
    if not isinstance(pin, Pin):
        raise InvalidArgument(f"pin is {pin!r}; give tiffin.Pin.NONE, SOFT or HARD")
    if pin_ttl is not None and pin is not Pin.SOFT:
        raise InvalidArgument("only a soft pin has a time to live; give pin=tiffin.Pin.SOFT")
    replica_count = count(replicas, "replicas")
    return _native.PutOptions(
        pin, pin_ttl, bool(overwrite), bool(atomic), bool(wait_for_room), replica_count
    )


def size_in_bytes(size: int | str, name: str) -> int:
    if isinstance(size, bool) or not isinstance(size, int | str):
        raise InvalidArgument(f"{name} is {size!r}; give bytes as an int, or text such as '4GiB'")
    return _native.parse_size(str(size))


def salt_bytes(salt: Key | None) -> bytes:
    if not isinstance(salt, str | bytes | None):
        raise InvalidArgument(f"salt is {salt!r}; give str or bytes")
    return salt.encode(errors="surrogatepass") if isinstance(salt, str) else salt or b""


def salt_suffix(salt: Key | None) -> str:
    """What a namespace's name gains for the values of a cache salt. Empty without a salt."""
    return _native.salt_suffix(salt_bytes(salt))


def count(value: int, name: str) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**32:
        raise InvalidArgument(f"{name} is {value!r}; give an int from 0 to {2**32 - 1}")
    return value
