"""What `kv_connector_extra_config` may say."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tiffin import _native
from tiffin._options import size_in_bytes
from tiffin.errors import InvalidArgument

_MAX_SECONDS = 600
_MAX_NAME_BYTES = 64


@dataclass(frozen=True)
class Settings:
    address: str = ""  # If empty: $TIFFIN_SOCKET, or else this host's own node.
    token_file: str = ""  # For a node on the network.
    # For a node that the engine starts.
    memory: str = "4GiB"
    disk: str = ""
    disk_size: str = ""

    namespace: str = "vllm"
    revision: str = ""  # Names what of the model cannot be identified by its tensors.
    frozen_weights: bool = False  # Nothing but vLLM's own update calls changes the model.
    update_series: str = ""  # Engines that name the same one apply the same weight updates.
    timeout: float = 5.0
    lookup_timeout: float = 1.0
    handoff_timeout: float = 2.0
    copy_threads: int = 0
    save_generated: bool = True
    layerwise: bool = False
    gpu_direct: bool = False
    documents: bool = False  # It runs the model's layers at the start, to find their rotations.

    def token(self) -> bytes | None:
        return _native.read_token_file(os.fsencode(self.token_file)) if self.token_file else None


def read_settings(given: Mapping[str, Any] | None) -> Settings:
    kinds = {field.name: type(field.default) for field in fields(Settings)}
    values = {"address": os.environ.get("TIFFIN_SOCKET", "")}
    for name, value in (given or {}).items():
        if name not in kinds:
            near = difflib.get_close_matches(name, kinds, n=1)
            advice = f"did you mean {near[0]!r}?" if near else f"it has {', '.join(kinds)}"
            raise InvalidArgument(f"the Tiffin connector has no setting {name!r}; {advice}")
        if value is not None:
            values[name] = _checked(name, value, kinds[name])
    settings = Settings(**values)  # type: ignore[arg-type]
    if bool(settings.disk) != bool(settings.disk_size):
        raise InvalidArgument("give disk and disk_size together, such as '/cache' and '100GiB'")
    settings.token()  # A file that cannot be read stops the start.
    return settings


def _checked(name: str, value: Any, kind: type) -> Any:
    if name in ("memory", "disk_size"):
        return str(size_in_bytes(value, name))
    # On vLLM's command line, dotted flags give every value as text.
    if kind is bool and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if kind in (int, float) and not isinstance(value, bool):
        least, most = (0, 64) if kind is int else (0.001, _MAX_SECONDS)
        try:
            if least <= kind(value) <= most:
                return kind(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise InvalidArgument(f"the setting {name} is {value!r}; give {least} to {most}")
    if kind is not str or not isinstance(value, str):
        wanted = {bool: "true or false", str: "text"}.get(kind, "a number")
        raise InvalidArgument(f"the setting {name} is {value!r}; give {wanted}")
    if name in ("namespace", "update_series") and len(value.encode()) > _MAX_NAME_BYTES:
        raise InvalidArgument(f"the setting {name} is too long; give up to {_MAX_NAME_BYTES} bytes")
    if name in ("address", "token_file", "disk"):
        return os.path.expanduser(value)  # noqa: PTH111 (`Path` would spoil a tcp:// address.)
    return value
