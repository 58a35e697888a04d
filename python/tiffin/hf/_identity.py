"""A digest of all in a model that shapes its KV. Names and paths are no part of it."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

from tiffin.hf._devices import finish_queued_work
from tiffin.hf._layers import matmul_precision
from tiffin.hf._probe import base_of, refuse

# They differ between copies of one model, and change no number in it. Each weight has its dtype.
_INCIDENTAL_CONFIG = {
    "_commit_hash",
    "_name_or_path",
    "architectures",
    "dtype",
    "transformers_version",
    "use_cache",
}
# What PEFT's layers switch without touching a weight.
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_SAMPLES_PER_TENSOR = 16
_HASH_CHUNK_BYTES = 8 << 20


class Identity:
    """Reads every weight once, and again whenever a cheap check finds that one has changed."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._placement: list[tuple[object, ...]] = []
        self._samples: list[list[torch.Tensor]] = []
        self._sampled: list[torch.Tensor] = []
        self._weights = ""
        # Where each weight was at the last check. Its device's number is no part of the digest.
        self.devices: list[torch.device] = []

    def current(self) -> str:
        tensors, adapters = _survey(self._model)
        placement = [_placement(tensor) for tensor in tensors.values()]
        if placement != self._placement or not self._samples_unchanged():
            self._weights = _hash_weights(self._model, tensors)
            self._samples = _sample_views(list(tensors.values()))
            self._sampled = self._read_samples()
            self._placement = placement
            self.devices = [tensor.device for tensor in tensors.values()]
        facts = [self._weights, adapters, _settings(base_of(self._model))]
        return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()

    def _read_samples(self) -> list[torch.Tensor]:
        return [torch.cat(views).view(torch.uint8) for views in self._samples]

    def _samples_unchanged(self) -> bool:
        # Writes through `.data` leave a tensor's version as it was.
        return all(map(torch.equal, self._read_samples(), self._sampled))


def _survey(model: Any) -> tuple[dict[str, torch.Tensor], list[object]]:
    tensors = {}
    adapters: list[object] = []
    for path, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            # Buffers that are not saved are either derived from the config, or scratch space
            # that changes with each call; of those, only the rotary frequencies count.
            scratch = name in module._non_persistent_buffers_set and not _is_rotary(module, name)
            if tensor is not None and not scratch:
                tensors[f"{path}.{name}"] = tensor
        if hasattr(type(module), "merged_adapters"):
            adapters.append([path, *(getattr(module, name, None) for name in _ADAPTER_STATE)])
    return tensors, adapters


def _is_rotary(module: torch.nn.Module, name: str) -> bool:
    # A length-dependent rotary swaps `inv_freq` as it runs, and keeps the original beside it.
    original = name.replace("inv_freq", "original_inv_freq")
    swapped = original in module._buffers and module._buffers[original] is not None
    return name.endswith("inv_freq") and not (swapped and _depends_on_length(module))


def _depends_on_length(module: torch.nn.Module) -> bool:
    kind = str(getattr(module, "rope_type", ""))
    return "dynamic" in kind or "longrope" in kind


def _placement(tensor: torch.Tensor) -> tuple[object, ...]:
    version = None if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), version, tensor.dtype, tensor.shape, tensor.stride()


def _sample_views(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    by_kind: dict[object, list[torch.Tensor]] = {}
    for tensor in tensors:
        # The whole storage, since flattening a strided tensor would copy it.
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if tensor.numel() > 0:
            # An odd step, so that the samples do not all fall into one column.
            step = span // _SAMPLES_PER_TENSOR | 1
            view = tensor.detach().as_strided(((span + step - 1) // step,), (step,))
            by_kind.setdefault((tensor.device, tensor.dtype), []).append(view)
    return list(by_kind.values())


def _hash_weights(model: Any, tensors: dict[str, torch.Tensor]) -> str:
    for name, tensor in tensors.items():
        if tensor.is_meta:
            refuse(model, f"{name} is offloaded, so its weights cannot be read; load them all")
        if type(tensor.detach()) is not torch.Tensor or tensor.is_quantized:
            refuse(model, f"{name} is a {type(tensor).__name__}, whose bytes cannot be read")
    for path, module in model.named_modules():
        if hasattr(module, "_packed_params"):
            refuse(model, f"{path} packs its weights where they cannot be read")
    # The pool's threads do not follow this thread's streams, which may still be writing weights.
    for device in {tensor.device for tensor in tensors.values()}:
        finish_queued_work(device)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        digests = pool.map(_hash_tensor, tensors.values())
    whole = hashlib.sha256()
    for (name, tensor), digest in zip(tensors.items(), digests, strict=True):
        facts = [name, str(tensor.dtype), list(tensor.shape), tensor.device.type, digest]
        whole.update(json.dumps(facts).encode())
    return whole.hexdigest()


def _hash_tensor(tensor: torch.Tensor) -> str:
    flat = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if flat.is_cpu:
        return hashlib.sha256(flat.numpy().data).hexdigest()
    # PyTorch reuses pinned buffers, so that gigabytes of weights fault in no new pages.
    buffer = torch.empty(
        _HASH_CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=flat.is_cuda
    )
    digest = hashlib.sha256()
    for chunk in flat.split(_HASH_CHUNK_BYTES):
        digest.update(buffer[: len(chunk)].copy_(chunk).numpy().data)
    return digest.hexdigest()


def _settings(base: Any) -> list[object]:
    device = base.device.type
    return [
        type(base).__qualname__,
        # A release may fix a model's arithmetic.
        transformers.__version__,
        _plain(base.config),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        matmul_precision(),
    ]


def _plain(value: Any) -> object:
    """A config as sorted lists. Its own `to_dict` takes milliseconds."""
    if isinstance(value, transformers.PreTrainedConfig):
        fields = {k: v for k, v in vars(value).items() if k not in _INCIDENTAL_CONFIG}
        return _plain({**fields, "model_type": value.model_type})
    if isinstance(value, dict):
        return [[str(key), _plain(value[key])] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set):
        return sorted(map(str, value))
    return _plain(value.to_dict()) if hasattr(value, "to_dict") else value
