"""What a master's flags decide for all of its clients, and how they learn it."""

import http.client
import json
import os
from dataclasses import dataclass, fields
from typing import Any

import tiffin
from tiffin import _native

POLICY_PATH = "/tiffin/policy"
MASTER_PATH = "/tiffin/master"  # A `mooncake_client` names its master there.

_PATIENCE_SECONDS = 3
_MAX_ANSWER_BYTES = 65536


@dataclass(frozen=True)
class Policy:
    lease_ms: int = 10_000
    soft_pin_ms: int = 1_800_000
    max_soft_pin_ms: int = 86_400_000
    liveness_seconds: int = 10
    offload: bool = False
    tenants: bool = False
    attach_to: str = ""  # A running Tiffin node, to use in place of the clients' memory.

    @classmethod
    def of_master(cls, address: str) -> "Policy":
        answer = ask(address, POLICY_PATH, "mooncake_master")
        return cls(**{each.name: answer.get(each.name, each.default) for each in fields(cls)})


def ask(address: str, path: str, command: str) -> dict[str, Any]:
    """Gets a JSON object from HOST:PORT, where `command` should run. It uses no proxy."""
    try:
        connection = http.client.HTTPConnection(address, timeout=_PATIENCE_SECONDS)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            answer = json.loads(response.read(_MAX_ANSWER_BYTES))
        finally:
            connection.close()
        if response.status != http.HTTPStatus.OK or not isinstance(answer, dict):
            raise ValueError(f"status {response.status}")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise tiffin.Unavailable(
            f"no {command} answers at {address!r} ({error!r}); check the address, and that the "
            f"{command} of tiffin-mooncake runs there, not Mooncake's"
        ) from None
    return answer


def token() -> bytes:
    """What the pool's nodes ask of callers. Empty if nothing."""
    path = os.environ.get("TIFFIN_MOONCAKE_TOKEN_FILE")
    return _native.read_token_file(os.fsencode(path)) if path else b""
