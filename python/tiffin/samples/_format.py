"""Encodes a sample as one stored value, and parses it. docs/guides/samples.md has the format."""

import json
import math
import os
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tiffin.errors import InvalidArgument
from tiffin.samples._arguments import format_key

ALIGNMENT = 64
MAX_AXES = 32
MAX_TABLE_BYTES = 1 << 20

_MAGIC = b"TIFFSMPL"
_VERSION = 1
# The magic, the version, the table's length and a random id. The checksum follows.
_START = struct.Struct("<8sII16s")
_CHECKSUM = struct.Struct("<I")
_TABLE_OFFSET = _START.size + _CHECKSUM.size
# A value's first bytes include the random id, so they identify the put that stored it.
IDENTITY_BYTES = _START.size

ELEMENT_BYTES = {
    name: size
    for size, names in {
        1: "bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
        " float8_e8m0fnu float4_e2m1fn_x2",
        2: "int16 uint16 float16 bfloat16",
        4: "int32 uint32 float32",
        8: "int64 uint64 float64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}


class Field(NamedTuple):
    """Describes one tensor of a sample. The header's table is a JSON list of these."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ELEMENT_BYTES[self.dtype]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def new_header(fields: Sequence[Field]) -> bytes:
    table = json.dumps(fields).encode()
    if len(table) > MAX_TABLE_BYTES:
        raise InvalidArgument(
            f"the sample's names and shapes take {len(table)} bytes, and the limit is "
            f"{MAX_TABLE_BYTES}; shorten the names, or stack some tensors"
        )
    start = _START.pack(_MAGIC, _VERSION, len(table), os.urandom(16))
    header = start + _CHECKSUM.pack(zlib.crc32(start + table)) + table
    return header.ljust(aligned(len(header)), b"\0")


def pieces_of(header: bytes, arrays: Iterable[Any]) -> list[Any]:
    """Return the buffers whose concatenation is the value: header, tensors and padding."""
    pieces = [header]
    for array in arrays:
        if array.nbytes > 0:
            pieces.append(array)
        if padding := -array.nbytes % ALIGNMENT:
            pieces.append(bytes(padding))
    return pieces


def parse(key: bytes, value: memoryview, size: int) -> list[tuple[Field, int]]:
    """Validate the header of a value of `size` bytes. Returns its fields, each with its offset.

    `value` may be only the start of the value, as long as it includes the whole header.
    """
    if value[: len(_MAGIC)] != _MAGIC:
        raise InvalidArgument(
            f"the value of {format_key(key)} is not a sample; read it with Store.get, or use "
            "another key"
        )
    if len(value) < _TABLE_OFFSET:
        raise _corrupt(key, "it ends inside its header")
    _, version, table_bytes, _ = _START.unpack_from(value)
    if version != _VERSION:
        raise InvalidArgument(
            f"sample {format_key(key)} has format {version}, and this release reads {_VERSION}; "
            "install the writer's release of Tiffin"
        )
    if table_bytes > min(MAX_TABLE_BYTES, len(value) - _TABLE_OFFSET):
        raise _corrupt(key, "its table is too long")
    table = bytes(value[_TABLE_OFFSET : _TABLE_OFFSET + table_bytes])
    (checksum,) = _CHECKSUM.unpack_from(value, _START.size)
    if checksum != zlib.crc32(table, zlib.crc32(value[: _START.size])):
        raise _corrupt(key, "its header fails its checksum")

    placed, offset = [], aligned(_TABLE_OFFSET + table_bytes)
    for field in _fields_in(key, table):
        placed.append((field, offset))
        offset += aligned(field.size)
    if offset != size:
        raise _corrupt(key, f"it has {size} bytes, and its header describes {offset}")
    return placed


def _fields_in(key: bytes, table: bytes) -> list[Field]:
    try:
        fields = [Field(name, dtype, tuple(shape)) for name, dtype, shape in json.loads(table)]
    except (ValueError, TypeError, RecursionError):
        fields = []
    well_formed = fields and all(map(_is_well_formed, fields))
    if not well_formed or len({field.name for field in fields}) < len(fields):
        raise _corrupt(key, "its table is malformed")
    for name, dtype, _ in fields:
        if dtype not in ELEMENT_BYTES:
            raise InvalidArgument(
                f"{name!r} of sample {format_key(key)} has the unknown dtype {dtype!r}; "
                "install the writer's release of Tiffin"
            )
    return fields


def _is_well_formed(field: Field) -> bool:
    return (
        isinstance(field.name, str)
        and isinstance(field.dtype, str)
        and len(field.shape) <= MAX_AXES
        and all(type(length) is int and length >= 0 for length in field.shape)
        # The value's length does not bound an empty tensor's other axes.
        and math.prod(filter(None, field.shape)) < 2**59
    )


def _corrupt(key: bytes, reason: str) -> InvalidArgument:
    return InvalidArgument(
        f"sample {format_key(key)} is corrupt: {reason}; remove it and put it again"
    )
