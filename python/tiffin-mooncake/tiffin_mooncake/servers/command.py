"""What both commands do: read their settings, print help, and serve until a signal."""

import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import tiffin
from tiffin import InvalidArgument
from tiffin_mooncake import values
from tiffin_mooncake._native import log
from tiffin_mooncake.servers import config_file, flags
from tiffin_mooncake.servers.flags import Flag

_HELP = {"h", "help", "helpfull", "helpmatch", "helpon", "helppackage", "helpshort", "helpxml"}
_FLAG_OF_KEY = {"client_live_ttl_sec": "client_ttl", "client_active_ttl_sec": "client_ttl"}


def settings_of(words: Sequence[str], own: Mapping[str, Flag]) -> SimpleNamespace:
    """A flag comes before the config file, and that before the default. `given` has the names."""
    known = {**flags.COMMON, **own}
    given = flags.parse(words, known)
    if path := given.get("config_path"):
        given = {**_read_config(path, known), **given}
    for name, value in given.items():
        if value and known[name].refusal:
            raise InvalidArgument(f"{name} cannot be honoured: {known[name].refusal}")
    idle = [name for name in given if given[name] and name in own and not own[name].help]
    if idle:
        log(f"these settings have no effect here, and protect no data: {', '.join(idle)}")
    defaults = {name: flag.default for name, flag in known.items()}
    return SimpleNamespace(**{**defaults, **given}, given=set(given))


# Mooncake ignores a key that it does not know. One that is nearly ours is taken for a mistake.
def _read_config(path: str, known: Mapping[str, Flag]) -> dict[str, Any]:
    effective = [
        *_FLAG_OF_KEY,
        *(name for name, flag in known.items() if flag.help or flag.refusal),
    ]
    found: dict[str, Any] = {}
    for key, text in config_file.read_settings(path):
        name = key.strip().lstrip("-").replace("-", "_")
        name = _FLAG_OF_KEY.get(name, name)
        if name in known:
            value = values.checked(known[name].parse, text, f"{key} in {path!r}")
            if found.setdefault(name, value) != value:
                raise InvalidArgument(f"{path!r} gives {name} two values; remove one")
        elif remedy := flags.suggestion(name, effective):
            raise InvalidArgument(f"{path!r} has the unknown key {key!r}; {remedy}, or remove it")
        else:
            log(f"{path!r} has the unknown key {key!r}, which is ignored")
    return found


def run(
    command: str, own: Mapping[str, Flag], start: Callable[[SimpleNamespace, ExitStack], str]
) -> int:
    """Serves until SIGTERM or SIGINT. `start` says where, and leaves its clean-up on the stack."""
    words = sys.argv[1:]
    asked = {word.lstrip("-").partition("=")[0] for word in words if word.startswith("-")}
    if asked & {*_HELP, "version"}:
        print(f"{command} of tiffin-mooncake {tiffin.__version__}")
        if asked & _HELP:
            _print_help(own)
        return 0
    stops = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    try:
        with ExitStack() as running:
            print(f"{command}: ready on {start(settings_of(words, own), running)}", flush=True)
            signal.sigwait(stops)
    except tiffin.Error as error:
        log(str(error))
        return 1
    return 0


def _print_help(own: Mapping[str, Flag]) -> None:
    for name, flag in own.items():
        if flag.help:
            print(f"  --{name}={flag.default}\n      {flag.help}")
    for name, flag in own.items():
        if flag.refusal:
            print(f"  --{name}\n      Refused: {flag.refusal}")
    print("Mooncake's other flags are accepted, and have no effect.")
