"""Writes small JSON files durably, and locks files so that processes can share a folder."""

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Any


def try_lock(path: Path, resources: contextlib.ExitStack) -> bool:
    """Lock a file until `resources` is closed. Returns False if another process or user has it."""
    with contextlib.ExitStack() as attempt:
        try:
            lock = attempt.enter_context(open(path, "a", opener=_open_private))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except PermissionError:
            if path.exists():
                return False
            raise
        attempt.callback(_unlock, lock.fileno(), os.getpid())
        resources.push(attempt.pop_all())
        return True


# A forked child shares the lock. It must neither release it nor keep it after its parent.
def _unlock(descriptor: int, owner: int) -> None:
    if os.getpid() == owner:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def read_json(path: Path) -> dict[str, Any]:
    """Return the file's JSON object, or an empty dict if there is no such file."""
    try:
        found = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    if not isinstance(found, dict):
        raise ValueError("it has no JSON object")
    return found


def write_json(path: Path, value: dict[str, Any]) -> None:
    """Replace the file atomically and durably. The caller must hold the file's lock."""
    temporary = path.with_suffix(".new")
    with open(temporary, "w", opener=_open_private) as file:
        json.dump(value, file)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
