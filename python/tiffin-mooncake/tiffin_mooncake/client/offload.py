"""The disk behind a client's segment."""

import contextlib
import fcntl
import os
import shutil
from pathlib import Path

from tiffin import Unavailable
from tiffin_mooncake.client.arguments import parse_size

_MAX_CLIENTS_PER_PATH = 1024
_SIZE_VARIABLE = "MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES"
_SEGMENTS_ON_DISK = 8


def claim_disk(path: str, segment_bytes: int, resources: contextlib.ExitStack) -> tuple[Path, int]:
    """An empty folder of this client's own, which goes with `resources`, and its size."""
    root = Path(path or os.environ.get("MOONCAKE_OFFLOAD_FILE_STORAGE_PATH", "/data/file_storage"))
    try:
        root.mkdir(parents=True, exist_ok=True)
        folder = _claim_folder(root, resources)
        affordable = shutil.disk_usage(root).free // 2
    except OSError as error:
        raise Unavailable(f"cannot offload to {str(root)!r}: {error}; check the path") from None
    if limit := os.environ.get(_SIZE_VARIABLE):
        return folder, parse_size(limit, _SIZE_VARIABLE)
    return folder, max(min(_SEGMENTS_ON_DISK * segment_bytes, affordable), 1 << 20)


# The numbers are used again, so what a killed client left is cleared by the next.
def _claim_folder(root: Path, resources: contextlib.ExitStack) -> Path:
    for number in range(_MAX_CLIENTS_PER_PATH):
        with contextlib.ExitStack() as attempt:
            lock = attempt.enter_context((root / f"tiffin-mooncake-{number}.lock").open("a"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            folder = root / f"tiffin-mooncake-{number}"
            shutil.rmtree(folder, ignore_errors=True)
            attempt.callback(_remove_unless_forked, folder, os.getpid())
            resources.push(attempt.pop_all())
            return folder
    raise Unavailable(f"{_MAX_CLIENTS_PER_PATH} clients offload to {str(root)!r}; give another")


def _remove_unless_forked(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
