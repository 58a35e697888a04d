"""Reads the file of `--config_path`: one mapping of names to plain values, in JSON or YAML."""

import json
import re
from pathlib import Path

import yaml

from tiffin import InvalidArgument

_MAX_BYTES = 1 << 20
# Mooncake's JSON may have comments, and a comma after the last value.
_STRING = r'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.S)
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*}})", re.S)


def read_text(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"cannot read {path!r}: {error}; check the path") from None
    if len(data) > _MAX_BYTES:
        raise InvalidArgument(f"{path!r} has over {_MAX_BYTES} bytes; check the path")
    return data.decode(json.detect_encoding(data), errors="replace")


def read_settings(path: str) -> list[tuple[str, str]]:
    """Return (name, value) pairs, with each value as the text of a flag. A null value is empty."""
    text = read_text(path)
    is_json = Path(path).suffix.lower() == ".json"
    try:
        if not text.strip():
            raise ValueError("it is empty")
        return _json_pairs(text) if is_json else _yaml_pairs(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        example = '{"rpc_port": 50051}' if is_json else "rpc_port: 50051"
        reason = " ".join(str(error).split())
        raise InvalidArgument(f"cannot use {path!r}: {reason}; write it like {example}") from None


def _json_pairs(text: str) -> list[tuple[str, str]]:
    # Newlines are kept, so that the line numbers in errors stay right.
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    pairs = json.loads(text, object_pairs_hook=tuple)
    if not isinstance(pairs, tuple):
        raise ValueError("it is not a mapping of names to values")
    return [(name, _json_text(name, value)) for name, value in pairs]


def _json_text(name: str, value: object) -> str:
    if isinstance(value, tuple | list):
        raise ValueError(f"{name!r} has nested values")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value)


# This reads YAML's nodes, which keep each value's text, so that YAML does not guess the types.
def _yaml_pairs(text: str) -> list[tuple[str, str]]:
    root = yaml.compose(text.expandtabs(), yaml.SafeLoader)
    if root is None or _is_null(root):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it is not a mapping of names to values")
    for name, value in root.value:
        if not isinstance(name, yaml.ScalarNode) or not isinstance(value, yaml.ScalarNode):
            raise ValueError(f"line {name.start_mark.line + 1} has nested values")
    return [(name.value, "" if _is_null(value) else value.value) for name, value in root.value]


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
