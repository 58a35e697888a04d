"""Parses command lines and flag files in the syntax of gflags."""

import difflib
import fnmatch
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tiffin import InvalidArgument
from tiffin_mooncake import values
from tiffin_mooncake.servers.config_file import read_text

_MAX_INCLUSIONS = 256


class Flag(NamedTuple):
    parse: Callable[[str], Any]  # Raises a ValueError that describes the expected form.
    default: Any = None
    help: str = ""  # Empty if the flag has no effect.
    rejection: str = ""  # If set, a truthy value is an error, and this is the remedy.


def ignored(parse: Callable[[str], Any], names: str) -> dict[str, Flag]:
    return dict.fromkeys(names.split(), Flag(parse))


# The flags of glog and of the allocator, which both of Mooncake's commands have.
COMMON = {
    **ignored(
        values.boolean,
        """alsologtostderr colorlogtostderr drop_log_memory log_prefix logtostderr
        stop_logging_if_full_disk symbolize_stacktrace use_mmap_arena_allocator""",
    ),
    **ignored(
        values.integer(),
        """logbuflevel logbufsecs logemaillevel logfile_mode max_log_size minloglevel
        mmap_arena_pool_size stderrthreshold tab_completion_columns v""",
    ),
    **ignored(
        str,
        "alsologtoemail log_backtrace_at log_dir log_link logmailer tab_completion_word vmodule",
    ),
}
_GFLAGS_BUILTINS = ignored(str, "flagfile fromenv tryfromenv undefok")


def parse(arguments: Sequence[str], known: Mapping[str, Flag]) -> dict[str, Any]:
    """Return the values of the flags that are given. The last value of each counts."""
    known = {**known, **_GFLAGS_BUILTINS}
    given: dict[str, Any] = {}
    unknown: list[str] = []
    allowed_unknown: set[str] = set()
    pending = deque(_settings(arguments, known))
    inclusions = 0
    while pending:
        name, text = pending.popleft()
        if name not in known:
            unknown.append(name)
        elif name == "undefok":
            allowed_unknown.update(map(_normalised, text.split(",")))
        elif name in _GFLAGS_BUILTINS:
            if (inclusions := inclusions + 1) > _MAX_INCLUSIONS:
                raise InvalidArgument(f"--{name} includes itself; remove it from {text!r}")
            pending.extendleft(reversed(list(_included(name, text, known))))
        else:
            given[name] = values.checked(known[name].parse, text, f"--{name}")
    for name in unknown:
        if not {name, name.removeprefix("no")} & allowed_unknown:
            raise InvalidArgument(
                f"there is no flag {name!r}; {suggestion(name, known, '--') or 'see --help'}, "
                f"or ignore it with --undefok"
            )
    return given


def suggestion(name: str, known: Iterable[str], dashes: str = "") -> str:
    close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.85)
    return f"write {dashes}{close[0]}" if close else ""


def _normalised(name: str) -> str:
    return name.strip().replace("-", "_")


def _settings(arguments: Iterable[str], known: Mapping[str, Flag]) -> Iterator[tuple[str, str]]:
    pending = deque(arguments)
    while pending:
        argument = pending.popleft()
        if argument in ("", "--"):
            continue
        name, has_value, text = argument.lstrip("-").partition("=")
        name = _normalised(name)
        if not argument.startswith("-") or not name:
            raise InvalidArgument(f"{argument!r} is not a flag; write --name=value, or see --help")
        positive = name.removeprefix("no").removeprefix("_")
        if name not in known and positive in known and known[positive].parse is values.boolean:
            if has_value:
                raise InvalidArgument(f"--{name} takes no value; write --{positive}=false")
            yield positive, "false"
        elif has_value:
            yield name, text
        elif name not in known:
            yield name, pending.popleft() if pending and not pending[0].startswith("-") else ""
        elif known[name].parse is values.boolean:
            yield name, pending.popleft() if pending and values.is_boolean(pending[0]) else "true"
        elif pending and not pending[0].startswith("--"):
            yield name, pending.popleft()
        else:
            raise InvalidArgument(f"--{name} has no value; give one")


def _included(flag: str, text: str, known: Mapping[str, Flag]) -> Iterator[tuple[str, str]]:
    for item in filter(None, text.split(",")):
        if flag == "flagfile":
            yield from _settings(
                _read_flag_file(values.checked(values.path, item, "--flagfile")), known
            )
        elif (value := os.environ.get(f"FLAGS_{_normalised(item)}")) is not None:
            yield _normalised(item), value
        elif flag == "fromenv":
            raise InvalidArgument(f"--fromenv names {item!r}; set FLAGS_{_normalised(item)}")


# A line with no dash lists patterns of program names. The flags below it apply only to those.
def _read_flag_file(path: str) -> Iterator[str]:
    programs = (sys.argv[0], Path(sys.argv[0]).name)
    applies, follows_patterns = True, False
    for line in map(str.strip, read_text(path).splitlines()):
        if not line or line.startswith("#"):
            continue
        if line.startswith("-"):
            follows_patterns = False
            first, *rest = line.split(maxsplit=1)
            if applies:
                yield line if "=" in first else "=".join([first, *rest])
        elif "=" in line or ":" in line:
            raise InvalidArgument(f"{path!r} has the line {line!r}; write --name=value")
        else:
            matches = any(fnmatch.filter(programs, pattern) for pattern in line.split())
            applies, follows_patterns = matches or (follows_patterns and applies), True
