"""Checks the arguments of writers and readers, before anything is queued or awaited."""

import os

from tiffin._options import Key, Pin
from tiffin._store import Store
from tiffin.errors import InvalidArgument

_MAX_KEY_BYTES = 1024
_MAX_SECONDS = 365 * 24 * 3600
# TorchSpec's MOONCAKE_ENABLE_HARD_PIN is ignored, because TorchSpec sets it to 0 by default.
_PIN_VARIABLE = "TIFFIN_HARD_PIN"
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def checked_store(store: Store) -> Store:
    if not isinstance(store, Store):
        raise InvalidArgument(f"store is {store!r}; give what tiffin.open or connect returned")
    return store


def key_bytes(key: Key) -> bytes:
    if not isinstance(key, str | bytes):
        raise InvalidArgument(f"a key is str or bytes, not {type(key).__name__}")
    try:
        encoded = key.encode() if isinstance(key, str) else key
    except UnicodeEncodeError:
        raise InvalidArgument("the key has a lone surrogate; pass it as bytes") from None
    if not 1 <= len(encoded) <= _MAX_KEY_BYTES:
        raise InvalidArgument(f"the key has {len(encoded)} bytes; give 1 to {_MAX_KEY_BYTES}")
    return encoded


def format_key(key: bytes) -> str:
    return repr(key.decode(errors="backslashreplace"))


def seconds(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0 <= timeout <= _MAX_SECONDS:
        raise InvalidArgument(f"timeout is {timeout!r}; give seconds, from 0 to a year")
    return timeout


def positive_int(maximum: int, value: int, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= maximum:
        raise InvalidArgument(f"{name} is {value!r}; give an int from 1 to {maximum}")
    return value


def choose_pin(hard_pin: bool | None) -> Pin:
    if hard_pin is None:
        hard_pin = _hard_pin_from_environment()
    if not isinstance(hard_pin, bool):
        raise InvalidArgument(f"hard_pin is {hard_pin!r}; give True, False or None")
    return Pin.HARD if hard_pin else Pin.NONE


def _hard_pin_from_environment() -> bool:
    text = os.environ.get(_PIN_VARIABLE, "")
    setting = text.strip().lower() or "1"
    if setting not in _YES + _NO:
        raise InvalidArgument(f"{_PIN_VARIABLE} is {text!r}; set it to 1 or 0, or unset it")
    return setting in _YES
