"""Digests of the weights behind a model's or an adapter's name. The name plays no part."""

import contextlib
import hashlib
import json
import os
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub

from tiffin.vllm._engine import WeightSource
from tiffin.vllm._log import log

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
# Beside the weights, what else in a folder decides the arithmetic.
_SETTING_FILES = ("*.py", "adapter_config.json", "*quant*config.json", "*processor_config.json")
_CHUNK_BYTES = 16 << 20

Signature = tuple[tuple[str, int, int, int, int], ...]


def model_revision(settings: list[object], sources: list[WeightSource], revision: str) -> str:
    """A digest of an engine's settings and weights. `revision`, if given, names the weights."""
    facts = [*settings, revision or [_loaded_weights(source) for source in sources]]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def _loaded_weights(source: WeightSource) -> str:
    with contextlib.suppress(OSError):
        if source.is_files and (
            path := locate(source.name, "config.json", source.revision, source.download_folder)
        ):
            return digest_of(path)
    log.warning(
        "Tiffin: the weights of %r are not in files that can be read, so this engine shares no KV "
        "with others; name them with the setting `revision`",
        source.name,
    )
    return secrets.token_hex(16)


def locate(
    name: str, member: str, revision: str | None = None, cache: str | None = None
) -> Path | None:
    """A local path as it is, or the folder in the hub's cache that has a repository's `member`."""
    if (path := Path(name).expanduser()).exists():
        return path.resolve()
    with contextlib.suppress(ValueError):
        found = huggingface_hub.try_to_load_from_cache(name, member, cache, revision)
        if isinstance(found, str):
            return Path(found).parent
    return None


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    weights = {file for file in path.iterdir() if file.suffix in _WEIGHT_SUFFIXES}
    if not weights:
        raise FileNotFoundError(f"{path} has no weights")
    return sorted(weights.union(*map(path.glob, _SETTING_FILES)))


def signature_of(path: Path) -> Signature:
    """Changes whenever the digest could, and reads no file. Raises `OSError`."""
    statuses = ((file, file.stat()) for file in _files_in(path))
    return tuple(
        (str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for file, status in statuses
    )


def digest_of(path: Path) -> str:
    """Reads every byte, unless this user has seen the same files before. Raises `OSError`."""
    if path.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", path.name):
        return f"commit {path.name}"
    signature = signature_of(path)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tiffin"
    note = cache / f"weights-{hashlib.sha256(repr(signature).encode()).hexdigest()}"
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", known := note.read_text()):
            return known

    files = _files_in(path)
    with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
        parts = [
            [file.name, part] for file, part in zip(files, pool.map(_hash_file, files), strict=True)
        ]
    if signature_of(path) != signature:
        raise OSError(f"{path} changed while it was read")
    digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
    # Adapters come and go in great numbers, and are quickly read again.
    if sum(size for _, _, size, _, _ in signature) > 64 * _CHUNK_BYTES:
        with contextlib.suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest


def _hash_file(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
