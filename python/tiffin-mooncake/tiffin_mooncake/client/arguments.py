"""The arguments of `setup`, in both of its forms."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any

from tiffin import InvalidArgument
from tiffin_mooncake.values import boolean, checked

_SIZE = re.compile(r"\s*(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*([KMGT]?)B?\s*", re.I | re.A)
_LEAST_SIZE = 1024
_MOST_SIZE = 2**64 - 1
_DICT_DEFAULTS = {
    "global_segment_size": "16MB",
    "local_buffer_size": "16MB",
    "protocol": "tcp",
    "rdma_devices": "",
    "master_server_addr": "127.0.0.1:50051",
}
# LMCache's configurations spell two keys so.
_ALIASES = {"master_server_address": "master_server_addr", "device_name": "rdma_devices"}


@dataclass
class Arguments:
    """In the order of the positional form."""

    local_hostname: str
    metadata_server: str
    global_segment_size: int
    local_buffer_size: int
    protocol: str
    rdma_devices: str
    master_server_addr: str
    engine: object = None
    enable_ssd_offload: bool = False
    ssd_offload_path: str = ""
    tenant_id: str = "default"
    enable_client_http_server: bool = False
    client_http_port: int = 9300

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type is int:
                setattr(self, each.name, size_argument(value, each.name))
            elif each.type is str and not isinstance(value, str):
                raise TypeError(f"{each.name} is a {type(value).__name__}; give a str")

    @classmethod
    def from_dict(cls, config: Mapping[Any, object]) -> "Arguments":
        given = {str(key): str(value) for key, value in config.items() if value is not None}
        aliased = {name: given[alias] for alias, name in _ALIASES.items() if alias in given}
        given = {**_DICT_DEFAULTS, **aliased, **given}
        for name in ("local_hostname", "metadata_server"):
            if not given.get(name):
                raise InvalidArgument(f"the config has no {name}; add it")
        values: dict[str, Any] = {}
        for each in fields(cls):
            if each.name.endswith("_size"):
                values[each.name] = parse_size(given[each.name], each.name)
            elif each.name in given and each.type is bool:
                values[each.name] = checked(boolean, given[each.name].strip() or "0", each.name)
            elif each.name in given and each.type is str:
                values[each.name] = given[each.name]
        return cls(**values)


def size_argument(value: Any, name: str) -> int:
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) <= _MOST_SIZE:
        raise TypeError(f"{name} is {value!r}; give an int, 0 or more")
    return operator.index(value)


def parse_size(text: str, name: str) -> int:
    """Unlike in Tiffin's own sizes, KB is 1024 bytes."""
    if found := _SIZE.fullmatch(text):
        size = int(Fraction(found[1]) * 1024 ** " KMGT".index(found[2].upper() or " "))
        if size == 0 or _LEAST_SIZE <= size <= _MOST_SIZE:
            return size
    raise InvalidArgument(f"{name} is {text!r}; give 0, or 1024 bytes or more, such as '4GB'")
