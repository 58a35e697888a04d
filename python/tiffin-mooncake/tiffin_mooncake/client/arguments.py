"""Parses the arguments of `setup`, which come either one by one or as a dict."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any

from tiffin import InvalidArgument
from tiffin_mooncake.values import boolean, checked

_SIZE = re.compile(r"\s*(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*([KMGT]?)B?\s*", re.I | re.A)
_MIN_SIZE = 1024
_MAX_SIZE = 2**64 - 1
_DICT_DEFAULTS = {
    "global_segment_size": "16MB",
    "local_buffer_size": "16MB",
    "protocol": "tcp",
    "rdma_devices": "",
    "master_server_addr": "127.0.0.1:50051",
}
# LMCache's configurations use these names for two of the keys.
_ALIASES = {"master_server_address": "master_server_addr", "device_name": "rdma_devices"}


@dataclass
class Arguments:
    """The arguments of `setup`, in their positional order."""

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
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                setattr(self, field.name, size_argument(value, field.name))
            elif field.type is str and not isinstance(value, str):
                raise TypeError(f"{field.name} is a {type(value).__name__}; give a str")

    @classmethod
    def from_dict(cls, config: Mapping[Any, object]) -> "Arguments":
        texts = {str(key): str(value) for key, value in config.items() if value is not None}
        aliased = {name: texts[alias] for alias, name in _ALIASES.items() if alias in texts}
        texts = {**_DICT_DEFAULTS, **aliased, **texts}
        for name in ("local_hostname", "metadata_server"):
            if not texts.get(name):
                raise InvalidArgument(f"the config has no {name}; add it")
        values: dict[str, Any] = {}
        for field in fields(cls):
            if field.name.endswith("_size"):
                values[field.name] = parse_size(texts[field.name], field.name)
            elif field.name in texts and field.type is bool:
                values[field.name] = checked(boolean, texts[field.name].strip() or "0", field.name)
            elif field.name in texts and field.type is str:
                values[field.name] = texts[field.name]
        return cls(**values)


def size_argument(value: Any, name: str) -> int:
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) <= _MAX_SIZE:
        raise TypeError(f"{name} is {value!r}; give an int, 0 or more")
    return operator.index(value)


def parse_size(text: str, name: str) -> int:
    """Parse a size as Mooncake does. Unlike in Tiffin's own sizes, KB is 1024 bytes."""
    if found := _SIZE.fullmatch(text):
        size = int(Fraction(found[1]) * 1024 ** " KMGT".index(found[2].upper() or " "))
        if size == 0 or _MIN_SIZE <= size <= _MAX_SIZE:
            return size
    raise InvalidArgument(f"{name} is {text!r}; give 0, or 1024 bytes or more, such as '4GB'")
