"""Parsers for flags and environment variables. A ValueError's text describes the expected form."""

import contextlib
import math
import os
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

from tiffin import InvalidArgument

_Value = TypeVar("_Value")
_BOOLEANS = {
    **dict.fromkeys(("1", "t", "true", "y", "yes", "on"), True),
    **dict.fromkeys(("0", "f", "false", "n", "no", "off"), False),
}
_INTEGER = re.compile(r"[+-]?(?:[0-9]{1,20}|(?P<hex>0x[0-9a-f]{1,16}))", re.I)
_DURATION = re.compile(r"\+?(\d{1,20}(?:\.\d{1,9})?)\s*(ms|s|m|h|)", re.A | re.I)
_MILLISECONDS = {"": 1, "ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}
# This is the longest lease or soft pin that a node accepts.
_MAX_DURATION_MS = 365 * 24 * _MILLISECONDS["h"]


def is_boolean(text: str) -> bool:
    return text.strip().lower() in _BOOLEANS


def boolean(text: str) -> bool:
    if not is_boolean(text):
        raise ValueError("true or false")
    return _BOOLEANS[text.strip().lower()]


def integer(minimum: int = -(2**63), maximum: int = 2**64 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        found = _INTEGER.fullmatch(text.strip())
        if (
            not found
            or not minimum <= (value := int(found[0], 16 if found["hex"] else 10)) <= maximum
        ):
            raise ValueError(f"a whole number from {minimum} to {maximum}")
        return value

    return parse


port = integer(0, 65535)


def real(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise ValueError("a number such as 0.9")


def duration(text: str) -> int:
    """Parse a duration into milliseconds, capped at one year."""
    found = _DURATION.fullmatch(text.strip())
    if not found:
        raise ValueError("milliseconds, or a time such as 500ms, 30s, 5m or 1h")
    return min(round(Fraction(found[1]) * _MILLISECONDS[found[2].lower()]), _MAX_DURATION_MS)


def path(text: str) -> str:
    """Expand a leading `~`, which a shell does not do in `--flag=~/x`."""
    try:
        return str(Path(text).expanduser()) if text.startswith("~") else text
    except RuntimeError:
        raise ValueError("a path whose ~ names a user with a home") from None


def checked(parse: Callable[[str], _Value], text: str, name: str) -> _Value:
    try:
        return parse(text)
    except ValueError as expected:
        raise InvalidArgument(f"{name} is {text!r}; give {expected}") from None


def variable(name: str, parse: Callable[[str], _Value], default: _Value) -> _Value:
    """Parse an environment variable. An empty one counts as unset."""
    text = os.environ.get(name)
    return checked(parse, text, name) if text else default
