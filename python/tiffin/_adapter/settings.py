"""Parses an adapter's settings into a dataclass, whose field types each name their parser.

Numbers and flags are also accepted as text, because dotted command-line flags produce only text.
"""

import contextlib
import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, TypeVar, get_args

from tiffin import _native
from tiffin._options import size_in_bytes
from tiffin.errors import InvalidArgument

_MAX_NAME_BYTES = 64


def _parse_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"the setting {name} is {value!r}; give text")
    return value


def _parse_name(name: str, value: Any) -> str:
    if len((text := _parse_text(name, value)).encode()) > _MAX_NAME_BYTES:
        raise InvalidArgument(f"the setting {name} is too long; give up to {_MAX_NAME_BYTES} bytes")
    return text


def _parse_path(name: str, value: Any) -> str:
    # `Path` would collapse the two slashes of a tcp:// address.
    return os.path.expanduser(_parse_text(name, value))  # noqa: PTH111


def _parse_flag(name: str, value: Any) -> bool:
    if (text := str(value).lower()) not in ("true", "false"):
        raise InvalidArgument(f"the setting {name} is {value!r}; give true or false")
    return text == "true"


def number_parser(kind: type, least: float, most: float) -> Callable[[str, Any], Any]:
    def parse(name: str, value: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, bool) and least <= kind(value) <= most:
                return kind(value)
        raise InvalidArgument(f"the setting {name} is {value!r}; give {least} to {most}")

    return parse


Text = Annotated[str, _parse_text]
Name = Annotated[str, _parse_name]
PathText = Annotated[str, _parse_path]
Size = Annotated[str, lambda name, value: str(size_in_bytes(value, name))]
Flag = Annotated[bool, _parse_flag]
Seconds = Annotated[float, number_parser(float, 0.001, 600)]


@dataclass(frozen=True)
class ClientSettings:
    """The settings that every adapter has."""

    address: PathText = ""  # Defaults to $TIFFIN_SOCKET.
    token_file: PathText = ""  # Needed for a tenant, and for a node on the network.
    namespace: Name = ""
    timeout: Seconds = 5.0
    copy_threads: Annotated[int, number_parser(int, 0, 64)] = 0


S = TypeVar("S", bound=ClientSettings)


def parse_settings(kind: type[S], given: Mapping[str, Any]) -> S:
    """Raises `InvalidArgument` for an unknown name or a bad value. None selects the default."""
    parsers = {field.name: get_args(field.type)[1] for field in fields(kind)}
    values: dict[str, Any] = {"address": os.environ.get("TIFFIN_SOCKET", "")}
    for name, value in given.items():
        if name not in parsers:
            near = difflib.get_close_matches(name, parsers, n=1)
            advice = f"did you mean {near[0]!r}?" if near else f"it has {', '.join(parsers)}"
            raise InvalidArgument(f"Tiffin has no setting {name!r}; {advice}")
        if value is not None:
            values[name] = parsers[name](name, value)
    settings = kind(**values)
    if settings.token_file:  # Fail at start-up if it cannot be read.
        _native.read_first_token(os.fsencode(settings.token_file))
    return settings
