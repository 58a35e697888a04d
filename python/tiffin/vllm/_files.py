"""Computes digests of a model's or LoRA adapter's files, independent of the folder's name."""

import contextlib
import functools
import hashlib
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from tiffin.vllm._engine_info import WeightSource

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
# The files other than weights that affect the computation.
_SETTING_FILES = ("*.py", "adapter_config.json", "*quant*config.json", "*.index.json")
_CHUNK_BYTES = 16 << 20
# Timestamps are coarse, so a file this recent can change again and keep its timestamp.
_SETTLE_NANOSECONDS = 2 * 10**9
_MAX_CACHED = 4096
# The digest of a larger folder is cached on disk, for later start-ups.
_LARGE_BYTES = 1 << 30


class _Status(NamedTuple):
    """The `repr` of this class is hashed to name the file that caches a digest."""

    path: str
    inode: int
    size: int
    modified: int
    changed: int


_Signature = tuple[_Status, ...]


@dataclass(frozen=True)
class AdapterFiles:
    """A snapshot of an adapter's folder."""

    folder: Path
    signature: _Signature
    digest: str

    def are_unchanged(self) -> bool:
        """Compares only the files' metadata."""
        with contextlib.suppress(OSError):
            return _signature_of(self.folder) == self.signature
        return False


def adapter_files(path: str, is_3d: bool) -> AdapterFiles | None:
    """None unless the path is a folder with weights. `is_3d` is vLLM's `is_3d_lora_weight`."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        folder = Path(path).expanduser()
        signature = _signature_of(folder)
        return AdapterFiles(folder, signature, f"files {_digest_of(folder, signature)} {is_3d}")
    return None


def model_files(source: WeightSource) -> str | None:
    """Identify the files. None if they cannot be read, or changed after the engine started."""
    with contextlib.suppress(OSError, ValueError):
        path = _locate(source) if source.is_files else None
        if path is None:
            return None
        if path.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", path.name):
            return f"commit {path.name}"
        signature = _signature_of(path)
        if all(status.changed < source.configured_at for status in signature):
            return _digest_of(path, signature)
    return None


def _locate(source: WeightSource) -> Path | None:
    if (path := Path(source.name).expanduser()).exists():
        return path.resolve()
    if source.commit is None:  # A branch may have moved since the weights were loaded.
        return None
    found = huggingface_hub.try_to_load_from_cache(
        source.name, "config.json", source.download_folder, source.commit
    )
    return Path(found).parent if isinstance(found, str) else None


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    weights = {file for file in path.iterdir() if file.suffix in _WEIGHT_SUFFIXES}
    if not weights:
        raise FileNotFoundError(f"{path} has no weights")
    return sorted(weights.union(*map(path.glob, _SETTING_FILES)))


def _signature_of(path: Path) -> _Signature:
    statuses = ((file, file.stat()) for file in _files_in(path))
    return tuple(
        _Status(
            str(file.resolve()),
            status.st_ino,
            status.st_size,
            status.st_mtime_ns,
            status.st_ctime_ns,
        )
        for file, status in statuses
    )


def _digest_of(path: Path, signature: _Signature) -> str:
    latest = max(status.changed for status in signature)
    is_settled = latest < time.time_ns() - _SETTLE_NANOSECONDS
    return _cached_digest(path, signature) if is_settled else _hash_files(path, signature)


@functools.lru_cache(_MAX_CACHED)
def _cached_digest(path: Path, signature: _Signature) -> str:
    if sum(status.size for status in signature) <= _LARGE_BYTES:
        return _hash_files(path, signature)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tiffin"
    cache_file = cache / f"weights-{hashlib.sha256(repr(signature).encode()).hexdigest()}"
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", cached := cache_file.read_text()):
            return cached
    digest = _hash_files(path, signature)
    with contextlib.suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        cache_file.write_text(digest)
    return digest


def _hash_files(path: Path, signature: _Signature) -> str:
    files = _files_in(path)
    with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
        parts = [
            [file.name, part] for file, part in zip(files, pool.map(hash_file, files), strict=True)
        ]
    if _signature_of(path) != signature:
        raise OSError(f"{path} changed while it was read")
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def hash_file(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
