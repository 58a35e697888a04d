"""The parts that both commands share: reading settings, printing help and waiting for a signal."""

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


def settings_of(arguments: Sequence[str], command_flags: Mapping[str, Flag]) -> SimpleNamespace:
    """Return all settings. Flags override the config file. `given` names those that were set."""
    known = {**flags.COMMON, **command_flags}
    given = flags.parse(arguments, known)
    if path := given.get("config_path"):
        given = {**_read_config(path, known), **given}
    for name, value in given.items():
        if value and known[name].rejection:
            raise InvalidArgument(f"{name} cannot be honoured: {known[name].rejection}")
    ineffective = [
        name
        for name in given
        if given[name] and name in command_flags and not command_flags[name].help
    ]
    if ineffective:
        log(f"these settings have no effect here, and protect no data: {', '.join(ineffective)}")
    defaults = {name: flag.default for name, flag in known.items()}
    return SimpleNamespace(**{**defaults, **given}, given=set(given))


# Unknown keys are ignored, as in Mooncake, unless one looks like a misspelling of an effective key.
def _read_config(path: str, known: Mapping[str, Flag]) -> dict[str, Any]:
    effective = [
        *_FLAG_OF_KEY,
        *(name for name, flag in known.items() if flag.help or flag.rejection),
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
    command: str,
    command_flags: Mapping[str, Flag],
    start: Callable[[SimpleNamespace, ExitStack], str],
) -> int:
    """Serve until SIGTERM or SIGINT. `start` returns the address, and registers its clean-up."""
    arguments = sys.argv[1:]
    names = {
        argument.lstrip("-").partition("=")[0] for argument in arguments if argument.startswith("-")
    }
    if names & {*_HELP, "version"}:
        print(f"{command} of tiffin-mooncake {tiffin.__version__}")
        if names & _HELP:
            _print_help(command_flags)
        return 0
    stop_signals = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    try:
        with ExitStack() as running:
            print(
                f"{command}: ready on {start(settings_of(arguments, command_flags), running)}",
                flush=True,
            )
            signal.sigwait(stop_signals)
    except tiffin.Error as error:
        log(str(error))
        return 1
    return 0


def _print_help(command_flags: Mapping[str, Flag]) -> None:
    for name, flag in command_flags.items():
        if flag.help:
            print(f"  --{name}={flag.default}\n      {flag.help}")
    for name, flag in command_flags.items():
        if flag.rejection:
            print(f"  --{name}\n      Refused: {flag.rejection}")
    print("Mooncake's other flags are accepted, and have no effect.")
