"""Digests of the weights behind a model's or an adapter's name. The name plays no part."""

import contextlib
import hashlib
import json
import os
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
import vllm

from tiffin.vllm._log import log
from tiffin.vllm._settings import Settings

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
# Beside the weights, what else in a folder decides the arithmetic.
_SETTING_FILES = ("*.py", "adapter_config.json", "*quant*config.json", "*processor_config.json")
_INCIDENTAL_CONFIG = {"_commit_hash", "_name_or_path", "transformers_version", "use_cache"}
_CHUNK_BYTES = 16 << 20

Signature = tuple[tuple[str, int, int, int, int], ...]


def model_revision(config: Any, settings: Settings) -> str:
    """A digest of all in an engine's config and weights that shapes its KV."""
    models = [config.model_config]
    speculation = config.speculative_config
    if speculation is not None and speculation.draft_model_config is not None:
        models.append(speculation.draft_model_config)
    facts = [
        vllm.__version__,
        config.cache_config.cache_dtype,
        config.num_hash_lookahead_tokens,
        speculation and speculation.method,
        [_arithmetic(model) for model in models],
        settings.revision or [_loaded_weights(model, config) for model in models],
    ]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def _arithmetic(model: Any) -> list[object]:
    config = _plain(model.hf_config.to_dict())
    media = model.multimodal_config
    media_settings = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")
    return [
        config,
        model.dtype,
        model.quantization,
        _plain(getattr(model, "quantization_config", None)),
        model.model_impl,
        # LongRoPE picks its frequencies by the engine's longest sequence.
        "long_factor" in str(config) and model.max_model_len,
        media and [_plain(getattr(media, name, None)) for name in media_settings],
    ]


def _plain(value: Any) -> object:
    if isinstance(value, dict):
        names = sorted(value.keys() - _INCIDENTAL_CONFIG, key=str)
        return [[str(name), _plain(value[name])] for name in names]
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _loaded_weights(model: Any, config: Any) -> str:
    loading = config.load_config
    from_files = not model.model_weights and loading.load_format != "dummy"
    with contextlib.suppress(OSError):
        if from_files and (
            path := locate(model.model, "config.json", model.revision, loading.download_dir)
        ):
            return digest_of(path)
    log.warning(
        "Tiffin: the weights of %r are not in files that can be read, so this engine shares no KV "
        "with others; name them with the setting `revision`",
        model.model,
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
