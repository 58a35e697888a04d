"""Identifies an SGLang engine's weights and settings, since HiCache passes only the served name."""

import contextlib
import hashlib
import json
import logging
import re
import secrets
from pathlib import Path

import huggingface_hub
import psutil
import sglang
from sglang.srt import runtime_context

import tiffin
from tiffin.sglang import _updates
from tiffin.sglang._engine_settings import engine_settings

_log = logging.getLogger("tiffin.sglang")

_MODEL_SUFFIXES = {".bin", ".gguf", ".json", ".pt", ".pth", ".py", ".safetensors"}
# The load formats that read the model's folder.
_FILE_FORMATS = {
    "auto",
    "bitsandbytes",
    "fastsafetensors",
    "gguf",
    "layered",
    "mistral",
    "pt",
    "safetensors",
    "sharded_state",
}


_PROCESS_ID = secrets.token_hex(16)
# Maps each `revision` to the update count at which it was first used.
_revision_counts: dict[str, int] = {}


def digest_of(hashed: object) -> str:
    return hashlib.sha256(json.dumps(hashed, default=str).encode()).hexdigest()[:32]


def weights_label() -> tuple[object, ...]:
    """A cheap value that changes with every update of the weights."""
    model, serving = runtime_context.get_model(), runtime_context.get_serving()
    return _updates.count(), model.model_path, serving.weight_version


def model_digest(served_name: str | None, revision: str) -> str:
    """The same on all ranks of an engine, unless its weights cannot be identified."""
    updates = _updates.count()
    if not revision:
        weights = _all_weights()
        if updates:
            weights = [_unshared("the weights may have been updated since they were loaded")]
        elif runtime_context.get_observability().forward_hooks:
            weights.append(_unshared("the model has forward hooks"))
    elif _revision_counts.setdefault(revision, updates) == updates:
        weights = [revision]
    else:
        weights = [_unshared("the weights were updated, and `revision` is the same as before")]
    version = runtime_context.get_serving().weight_version
    return digest_of([sglang.__version__, served_name, weights, version, engine_settings()])


def _unshared(reason: str) -> str:
    _log.warning(
        "Tiffin: %s, so this process shares no pages; name the weights with a new `revision`",
        reason,
    )
    return f"process {_PROCESS_ID} after {_updates.count()} updates"


def _all_weights() -> list[str]:
    model, draft = runtime_context.get_model(), runtime_context.get_spec()
    if model.load_format not in _FILE_FORMATS:
        raise _not_from_files(model.model_path)
    weights = [_weights(model.model_path, model.revision, model.download_dir)]
    if path := draft.speculative_draft_model_path:
        weights.append(_weights(path, draft.speculative_draft_model_revision, model.download_dir))
    # SGLang's keys identify a start-up adapter by name and path, not by its contents.
    adapters = runtime_context.get_lora().lora_paths or ()
    return weights + [_weights(adapter.lora_path, None, None) for adapter in adapters]


def _weights(name: str, revision: str | None, cache: str | None) -> str:
    """A Hub commit, or a digest of the files' metadata. Every rank calls this, so none is read."""
    with contextlib.suppress(OSError, ValueError):
        if path := _locate(name, revision, cache):
            if path.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", path.name):
                branch = path.parents[1] / "refs" / (revision or "main")
                is_named_by_branch = not Path(name).expanduser().exists() and branch.exists()
                return _if_unchanged(f"commit {path.name}", [branch] if is_named_by_branch else [])
            files = sorted(path.iterdir()) if path.is_dir() else [path]
            if files := [file for file in files if file.suffix in _MODEL_SUFFIXES]:
                return _if_unchanged(f"files {digest_of([*map(_file_metadata, files)])}", files)
    raise _not_from_files(name)


def _if_unchanged(identity: str, files: list[Path]) -> str:
    """The weights are already loaded, so a file newer than the process may differ from them."""
    started = psutil.Process().create_time()
    if newer := [file for file in files if file.stat().st_ctime >= started]:
        return f"{identity} in {_unshared(f'{str(newer[0])!r} changed after the engine started')}"
    return identity


def _not_from_files(name: str) -> tiffin.InvalidArgument:
    return tiffin.InvalidArgument(
        f"the weights of {name!r} do not come from files on this host; name them with the setting "
        "`revision`"
    )


def _locate(name: str, revision: str | None, cache: str | None) -> Path | None:
    if (path := Path(name).expanduser()).exists():
        return path.resolve()
    for config in ("config.json", "adapter_config.json"):
        found = huggingface_hub.try_to_load_from_cache(name, config, cache, revision)
        if isinstance(found, str):
            return Path(found).parent
    return None


def _file_metadata(file: Path) -> tuple[object, ...]:
    status = file.stat()
    return file.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
