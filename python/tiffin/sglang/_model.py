"""What in an engine shapes all of its KV. HiCache gives a back end only the model's served name."""

import contextlib
import hashlib
import json
import re
from pathlib import Path

import huggingface_hub
import sglang
from sglang.srt import runtime_context

import tiffin

_MODEL_SETTINGS = (
    "context_length",  # Some rotary schemes pick their frequencies by it.
    "dtype",
    "indexer_kv_cache_dtype",
    "json_model_override_args",
    "kv_cache_dtype",
    "model_impl",
    "modelopt_quant",
    "qsa_indexer_dtype",
    "quantization",
    "quantization_param_path",
    "training_free_loop",
)
# Some kernels keep a page's bytes in an order of their own.
_KERNEL_SETTINGS = ("attention_backend", "decode_attention_backend", "prefill_attention_backend")
_DRAFT_SETTINGS = ("speculative_algorithm", "speculative_draft_model_quantization")
_MODEL_SUFFIXES = {".bin", ".gguf", ".json", ".pt", ".pth", ".py", ".safetensors"}
# These load what is in the model's folder.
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


def digest_of(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


def weights_label() -> tuple[object, object]:
    """Cheap. It changes with those updates of the weights that SGLang records."""
    return runtime_context.get_model().model_path, runtime_context.get_serving().weight_version


def model_digest(served_name: str | None, revision: str) -> str:
    """The same on all ranks of an engine."""
    model, draft = runtime_context.get_model(), runtime_context.get_spec()
    return digest_of(
        [
            sglang.__version__,
            served_name,
            revision or _all_weights(),
            runtime_context.get_serving().weight_version,
            [getattr(model, name) for name in _MODEL_SETTINGS],
            [getattr(runtime_context.get_exec().kernel, name) for name in _KERNEL_SETTINGS],
            [getattr(draft, name) for name in _DRAFT_SETTINGS],
        ]
    )


def _all_weights() -> list[str]:
    model, draft = runtime_context.get_model(), runtime_context.get_spec()
    if model.load_format not in _FILE_FORMATS:
        raise _not_from_files(model.model_path)
    weights = [_weights(model.model_path, model.revision, model.download_dir)]
    if path := draft.speculative_draft_model_path:
        weights.append(_weights(path, draft.speculative_draft_model_revision, model.download_dir))
    # SGLang's keys know an adapter given at the start by its name and path, not by its contents.
    adapters = runtime_context.get_lora().lora_paths or ()
    return weights + [_weights(one.lora_path, None, None) for one in adapters]


def _weights(name: str, revision: str | None, cache: str | None) -> str:
    """A commit of the hub, or the identity of the files. Every rank asks, so none is read."""
    with contextlib.suppress(OSError, ValueError):
        if path := _locate(name, revision, cache):
            if path.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", path.name):
                return f"commit {path.name}"
            files = sorted(path.iterdir()) if path.is_dir() else [path]
            if marks := [_mark_of(file) for file in files if file.suffix in _MODEL_SUFFIXES]:
                return f"files {digest_of(marks)}"
    raise _not_from_files(name)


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


def _mark_of(file: Path) -> tuple[object, ...]:
    status = file.stat()
    return file.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
