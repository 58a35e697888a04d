"""Persists the master's node records, which list the removals that offline disks have missed.

Without them, a returning disk could bring back a value that was removed while it was offline.
"""

import contextlib
import secrets
from pathlib import Path
from typing import Any

from tiffin import Unavailable
from tiffin_mooncake import files

_FORMAT = 1


class State:
    def __init__(self, path: Path, port: int, cluster_id: str) -> None:
        self.path, self._owner = path, {"port": port, "cluster_id": cluster_id}
        self.entries: dict[str, str] = _read(path).get("entries", {})

    def save(self, entries: dict[str, str]) -> None:
        try:
            files.write_json(self.path, {"format": _FORMAT, **self._owner, "entries": entries})
        except OSError as error:
            raise _unusable(self.path, error) from None
        self.entries = entries


def claim_state(
    folder: Path, port: int, cluster_id: str, offload: bool, resources: contextlib.ExitStack
) -> State | None:
    """Lock and return the state of the last stopped master with this `cluster_id` and port.

    Some launchers choose a new port each time. So if no port matches, a master with `offload`
    continues the cluster that ran last, or starts a new one. One without `offload` gets None.
    """
    try:
        saved = {path: _read(path) for path in folder.glob("*.json")}
        candidates = [
            path
            for path, state in saved.items()
            if state.get("cluster_id") == cluster_id and (offload or state.get("port") == port)
        ]
        candidates.sort(
            key=lambda path: (
                bool(saved[path].get("entries")),
                saved[path].get("port") == port,
                path.stat().st_mtime_ns,
            ),
            reverse=True,
        )
        if offload:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            candidates.append(folder / f"{secrets.token_hex(8)}.json")
        for path in candidates:
            if files.try_lock(path.with_suffix(".lock"), resources):
                state = State(path, port, cluster_id)
                state.save(state.entries)
                return state
    except OSError as error:
        raise _unusable(folder, error) from None
    return None


def _read(path: Path) -> dict[str, Any]:
    try:
        state = files.read_json(path)
        if state and (state.get("format") != _FORMAT or not isinstance(state.get("entries"), dict)):
            raise ValueError(f"it is not of format {_FORMAT}")
    except ValueError as error:
        raise Unavailable(
            f"cannot read the master's state in {str(path)!r}: {error}; use the release that wrote "
            "it, or remove it to start a new cluster"
        ) from None
    return state


def _unusable(path: Path, error: OSError) -> Unavailable:
    return Unavailable(
        f"cannot keep the master's state in {str(path)!r}: {error}; free some space, or set "
        "XDG_STATE_HOME to a lasting folder that you can write to"
    )
