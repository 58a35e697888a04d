"""Small files that outlast a crash, and the locks by which processes share a folder."""

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Any


def try_lock(path: Path, resources: contextlib.ExitStack) -> bool:
    """False if another process or user has it. Otherwise it is held for as long as `resources`."""
    with contextlib.ExitStack() as attempt:
        try:
            lock = attempt.enter_context(open(path, "a", opener=_private))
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
    """Empty if there is no such file."""
    try:
        found = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    if not isinstance(found, dict):
        raise ValueError("it has no JSON object")
    return found


def write_json(path: Path, value: dict[str, Any]) -> None:
    """Durably, and whole or not at all. The caller holds the file's lock."""
    draft = path.with_suffix(".new")
    with open(draft, "w", opener=_private) as file:
        json.dump(value, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
