"""Chooses the folder for a client's SSD offload. A later client reuses the folder and its data."""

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
_DISK_TO_SEGMENT_RATIO = 8


@dataclass(frozen=True)
class Disk:
    folder: Path
    size: int

    def save_metadata(self, member: str) -> None:
        """Save the disk's size and its node's member name in a file beside the folder."""
        try:
            files.write_json(_metadata_path(self.folder), {"size": self.size, "member": member})
        except OSError as error:
            raise _unusable(self.folder.parent, error) from None


def evicts_from_disk() -> bool:
    policies = [os.environ.get(name, "").strip().lower() for name in _POLICY_VARIABLES]
    is_enabled = values.variable("MOONCAKE_OFFLOAD_ENABLE_EVICTION", values.boolean, True)
    return is_enabled and "none" not in policies


def claim_disk(
    path: str, segment_bytes: int, is_known: Callable[[str], bool], resources: contextlib.ExitStack
) -> Disk:
    """Lock a folder for this client until `resources` is closed. Nothing is ever deleted.

    `is_known(name)` returns whether the membership has a node record for that member. Without one,
    the removals that its disk has missed are unknown.
    """
    if "distributed" in os.environ.get("MOONCAKE_OFFLOAD_STORAGE_BACKEND_DESCRIPTOR", ""):
        raise InvalidArgument(
            "MOONCAKE_OFFLOAD_STORAGE_BACKEND_DESCRIPTOR cannot be honoured: a disk is read only "
            "through its own client; unset it, and use replica_num=2 to outlive a host"
        )
    path = path or os.environ.get("MOONCAKE_OFFLOAD_FILE_STORAGE_PATH") or "/data/file_storage"
    root = Path(values.checked(values.path, path, "ssd_offload_path")).absolute()
    limits = [parse_size(os.environ.get(name) or "0", name) for name in _SIZE_VARIABLES]
    limit = min(filter(None, limits), default=0)
    folders = [root / f"tiffin-mooncake-{number}" for number in range(_MAX_FOLDERS_PER_PATH)]
    try:
        root.mkdir(parents=True, exist_ok=True)
        for folder in sorted(folders, key=lambda folder: not folder.exists()):
            with contextlib.ExitStack() as attempt:
                if not files.try_lock(folder.with_suffix(".lock"), attempt):
                    continue
                if disk := _open_folder(folder, segment_bytes, limit, is_known):
                    resources.push(attempt.pop_all())
                    return disk
    except OSError as error:
        raise _unusable(root, error) from None
    raise Unavailable(f"{str(root)!r} has {_MAX_FOLDERS_PER_PATH} clients' folders; give another")


def _open_folder(
    folder: Path, segment_bytes: int, limit: int, is_known: Callable[[str], bool]
) -> Disk | None:
    half_of_free = shutil.disk_usage(folder.parent).free // 2
    default_size = max(min(_DISK_TO_SEGMENT_RATIO * segment_bytes, half_of_free), 1 << 20)
    if not folder.exists():
        disk = Disk(folder, limit or default_size)
        disk.save_metadata(member="")
        folder.mkdir(mode=0o700)
        return disk
    try:
        metadata = files.read_json(_metadata_path(folder))
        size, member = int(metadata["size"]), str(metadata["member"])
    except (LookupError, TypeError, ValueError):
        size, member = 0, "unknown"
    if folder.stat().st_uid != os.geteuid():
        return None
    # An empty name means that the first start did not finish. The node then validates the disk.
    if member and not is_known(member):
        _native.log_once(
            f"{str(folder)!r} is left as it is, since this master has no record of the removals "
            "that it missed; start the master that it was written under, or delete it, or set "
            "TIFFIN_MOONCAKE_FORCE_JOIN=1 to serve it even if that brings back removed keys"
        )
        return None
    # Never shrink by default: the disk's own files use up free space, and values would be lost.
    return Disk(folder, limit or max(size, default_size))


def _metadata_path(folder: Path) -> Path:
    return folder.with_suffix(".json")


def _unusable(root: Path, error: OSError) -> Unavailable:
    return Unavailable(f"cannot offload to {str(root)!r}: {error}; check the path")
