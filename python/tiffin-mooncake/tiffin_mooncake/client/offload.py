"""The disk behind a client's segment. Its folder outlasts the client, and the next one takes it."""

import contextlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tiffin import InvalidArgument, Unavailable
from tiffin_mooncake import _native, files, values
from tiffin_mooncake.client.arguments import parse_size

_MAX_FOLDERS_PER_PATH = 1024
_SIZE_VARIABLES = (
    "MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES",
    "MOONCAKE_OFFLOAD_BUCKET_MAX_TOTAL_SIZE",
    "MOONCAKE_OFFLOAD_BUCKET_MAX_PHYSICAL_BYTES",
    "MOONCAKE_BUCKET_MAX_TOTAL_SIZE",
)
_POLICY_VARIABLES = (
    "MOONCAKE_OFFLOAD_BUCKET_EVICTION_POLICY",
    "MOONCAKE_BUCKET_EVICTION_POLICY",
    "MOONCAKE_OFFSET_EVICTION_POLICY",
)
_SEGMENTS_ON_DISK = 8


@dataclass(frozen=True)
class Disk:
    folder: Path
    size: int

    def record(self, member: str) -> None:
        """Keeps its size, and its name in the roster, in a file beside the folder."""
        try:
            files.write_json(_record_of(self.folder), {"size": self.size, "member": member})
        except OSError as error:
            raise _unusable(self.folder.parent, error) from None


def evicts_from_disk() -> bool:
    policies = [os.environ.get(name, "").strip().lower() for name in _POLICY_VARIABLES]
    is_enabled = values.variable("MOONCAKE_OFFLOAD_ENABLE_EVICTION", values.boolean, True)
    return is_enabled and "none" not in policies


def claim_disk(
    path: str, segment_bytes: int, is_known: Callable[[str], bool], resources: contextlib.ExitStack
) -> Disk:
    """A folder that is this client's for as long as `resources`. It deletes nothing.

    `is_known` says whether the roster knows what the member of a name has missed.
    """
    if "distributed" in os.environ.get("MOONCAKE_OFFLOAD_STORAGE_BACKEND_DESCRIPTOR", ""):
        raise InvalidArgument(
            "MOONCAKE_OFFLOAD_STORAGE_BACKEND_DESCRIPTOR cannot be honoured: a disk is read only "
            "through its own client; unset it, and use replica_num=2 to outlive a host"
        )
    given = path or os.environ.get("MOONCAKE_OFFLOAD_FILE_STORAGE_PATH") or "/data/file_storage"
    root = Path(values.checked(values.path, given, "ssd_offload_path")).absolute()
    limits = [parse_size(os.environ.get(name) or "0", name) for name in _SIZE_VARIABLES]
    limit = min(filter(None, limits), default=0)
    folders = [root / f"tiffin-mooncake-{number}" for number in range(_MAX_FOLDERS_PER_PATH)]
    try:
        root.mkdir(parents=True, exist_ok=True)
        for folder in sorted(folders, key=lambda folder: not folder.exists()):
            with contextlib.ExitStack() as attempt:
                if not files.try_lock(folder.with_suffix(".lock"), attempt):
                    continue
                if disk := _take(folder, segment_bytes, limit, is_known):
                    resources.push(attempt.pop_all())
                    return disk
    except OSError as error:
        raise _unusable(root, error) from None
    raise Unavailable(f"{str(root)!r} has {_MAX_FOLDERS_PER_PATH} clients' folders; give another")


def _take(
    folder: Path, segment_bytes: int, limit: int, is_known: Callable[[str], bool]
) -> Disk | None:
    affordable = shutil.disk_usage(folder.parent).free // 2
    usual = max(min(_SEGMENTS_ON_DISK * segment_bytes, affordable), 1 << 20)
    if not folder.exists():
        disk = Disk(folder, limit or usual)
        disk.record(member="")
        folder.mkdir(mode=0o700)
        return disk
    try:
        record = files.read_json(_record_of(folder))
        size, member = int(record["size"]), str(record["member"])
    except (LookupError, TypeError, ValueError):
        size, member = 0, "unknown"
    if folder.stat().st_uid != os.geteuid():
        return None
    # With no name, its first start did not finish, and the node itself checks whose it is.
    if member and not is_known(member):
        _native.log_once(
            f"{str(folder)!r} is left as it is, since this master does not know what it has "
            "missed; start the master that it was written under, or delete it, or set "
            "TIFFIN_MOONCAKE_FORCE_JOIN=1 to serve it even if that brings back removed keys"
        )
        return None
    # The folder's own files have taken free space, and a smaller size would drop values.
    return Disk(folder, limit or max(size, usual))


def _record_of(folder: Path) -> Path:
    return folder.with_suffix(".json")


def _unusable(root: Path, error: OSError) -> Unavailable:
    return Unavailable(f"cannot offload to {str(root)!r}: {error}; check the path")
