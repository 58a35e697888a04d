"""Command lines in the syntax of gflags, and the frame of a command that takes one."""

import difflib
import re
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple

import tiffin
from tiffin import InvalidArgument
from tiffin._native.mooncake import log

_TRUTHS = {
    **dict.fromkeys(("1", "t", "true", "y", "yes"), True),
    **dict.fromkeys(("0", "f", "false", "n", "no"), False),
}
_DURATION = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?(ms|s|m|h|)", re.A | re.I)
_MILLISECONDS = {"": 1, "ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}
# All of the log goes to standard error, whatever these say.
_LOGGING_FLAGS = ("v", "logtostderr", "alsologtostderr")


class Flag(NamedTuple):
    parse: Callable[[str], Any]  # Its ValueError says what to give.
    default: Any
    help: str


def boolean(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ValueError("true or false")
    return _TRUTHS[text.lower()]


def number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,15}", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


port = number(0, 65535)


def duration(most_hours: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        found = _DURATION.fullmatch(text.strip())
        milliseconds = round(float(found[1]) * _MILLISECONDS[found[2].lower()]) if found else -1
        if not 0 <= milliseconds <= most_hours * _MILLISECONDS["h"]:
            raise ValueError(f"milliseconds, or a time such as 30s or 5m, up to {most_hours}h")
        return milliseconds

    return parse


def parse(words: Sequence[str], known: Mapping[str, Flag]) -> SimpleNamespace:
    """Mooncake's commands have many more flags. Those are logged and passed over."""
    values = {name: flag.default for name, flag in known.items()}
    others: list[str] = []
    left = list(words)
    while left:
        word = left.pop(0)
        name, has_value, text = word.lstrip("-").partition("=")
        name = name.replace("-", "_")
        if not word.startswith("-") or not name:
            raise InvalidArgument(f"{word!r} is no flag; write --name=value, or see --help")
        negated = known.get(name.removeprefix("no")) if name.startswith("no") else None
        if negated and negated.parse is boolean and not has_value:
            name, has_value, text = name.removeprefix("no"), "=", "false"
        flag = known.get(name)
        if not has_value and left and not left[0].startswith("-"):
            has_value, text = "=", left.pop(0)
        if flag is None:
            others.append(name)
            continue
        if not has_value and flag.parse is not boolean:
            raise InvalidArgument(f"--{name} has no value; give one")
        try:
            values[name] = flag.parse(text) if has_value else True
        except ValueError as wanted:
            raise InvalidArgument(f"--{name} is {text!r}; give {wanted}") from None
    for name in dict.fromkeys(name for name in others if name not in _LOGGING_FLAGS):
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
        hint = f"; the nearest that is, is --{close[0]}" if close else ""
        log(f"the flag {name!r} is not honoured{hint}")
    return SimpleNamespace(**values)


def run(
    command: str, known: Mapping[str, Flag], start: Callable[[SimpleNamespace, ExitStack], str]
) -> int:
    """Serves until SIGTERM or SIGINT. `start` says where, and leaves its clean-up on the stack."""
    asked = {word.lstrip("-") for word in sys.argv[1:] if word.startswith("-")}
    if asked & {"h", "help", "version"}:
        print(f"{command} of tiffin-mooncake {tiffin.__version__}")
        for name, flag in known.items() if "version" not in asked else ():
            print(f"  --{name}={flag.default}\n      {flag.help}")
        return 0
    stops = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    try:
        with ExitStack() as running:
            print(f"{command}: ready on {start(parse(sys.argv[1:], known), running)}", flush=True)
            signal.sigwait(stops)
    except tiffin.Error as error:
        log(str(error))
        return 1
    return 0
