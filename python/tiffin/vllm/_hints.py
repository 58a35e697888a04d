"""Parses a request's KV hints: vLLM's actions that retain, release and invalidate prefixes."""

import math
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tiffin.errors import InvalidArgument
from tiffin.vllm._transfer_params import transfer_params_of

_DEFAULT_SECONDS = 300.0  # As in vLLM.
_MAX_NAME_BYTES = 256
_MAX_ACTIONS = 16


class _Payload(msgspec.Struct, forbid_unknown_fields=True):  # type: ignore[call-arg]
    lease_id: str | None = None
    ttl_s: float | None = None
    scope: str | None = None


class _Action(msgspec.Struct, forbid_unknown_fields=True):  # type: ignore[call-arg]
    action_type: str
    action_id: str = ""
    action_version: str = "1"
    payload: dict[str, Any] = {}


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):  # type: ignore[call-arg]
    actions: list[_Action]
    protocol_version: str = "0.1"
    message_id: str = ""


@dataclass
class Hints:
    """What to do once the request has ended: first the releases, and then the retentions."""

    releases: dict[str, bool] = field(default_factory=dict)  # True also removes the name's blocks.
    retentions: dict[str, float] = field(default_factory=dict)  # The seconds of each name.
    forbids_saving: bool = False


def hints_of(request: Any, max_seconds: float) -> Hints:
    """Raises `InvalidArgument` for any hint that is meant for a store and cannot be followed."""
    hints = Hints()
    # vLLM 0.35 has no `kv_hints`, and the HTTP server of 0.36 does not set them.
    for given in (getattr(request, "kv_hints", None), transfer_params_of(request).get("kv_hints")):
        try:
            for action in [] if given is None else _actions_of(given):
                _add(action, getattr(request, "session_id", None), max_seconds, hints)
        except (msgspec.ValidationError, ValueError) as error:
            raise InvalidArgument(f"kv_hints is not valid: {str(error)!r:.200}") from error
    return hints


def _actions_of(given: Any) -> list[_Action]:
    envelope = msgspec.convert(given, _Envelope, from_attributes=True)
    if envelope.protocol_version != "0.1" or len(envelope.actions) > _MAX_ACTIONS:
        raise ValueError(f"give protocol_version 0.1, and up to {_MAX_ACTIONS} actions")
    # Other prefixes are for other connectors. A type without a prefix is a mistake.
    return [
        action
        for action in envelope.actions
        if action.action_type.lower().startswith("cpu") or "." not in action.action_type
    ]


def _add(action: _Action, session_id: str | None, max_seconds: float, hints: Hints) -> None:
    kind, payload = action.action_type, msgspec.convert(action.payload, _Payload)
    if kind not in ("cpu.retain", "cpu.release", "cpu.invalidate"):
        raise ValueError("give the action_type cpu.retain, cpu.release or cpu.invalidate")
    if action.action_version.partition(".")[0] != "1":
        raise ValueError("give the action_version 1")
    if payload.scope is not None:
        if (kind, payload.scope, payload.lease_id) != ("cpu.invalidate", "request", None):
            raise ValueError("only cpu.invalidate has a scope: request, without a lease_id")
        hints.forbids_saving = True
        return
    name = payload.lease_id or (None if kind == "cpu.invalidate" else session_id)
    if not name or len(name.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"give {kind} a lease_id of 1 to {_MAX_NAME_BYTES} bytes")
    if kind != "cpu.retain":
        hints.retentions.pop(name, None)
        hints.releases[name] = hints.releases.get(name) or kind == "cpu.invalidate"
        return
    seconds = _DEFAULT_SECONDS if payload.ttl_s is None else payload.ttl_s
    if not 0 < seconds < math.inf:
        raise ValueError("give a ttl_s above 0")
    hints.retentions[name] = max(hints.retentions.get(name, 0), min(seconds, max_seconds))
