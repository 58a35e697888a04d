"""Identifies each LoRA adapter at the moment when a worker loads it."""

import contextlib
import copy
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from tiffin.vllm._files import adapter_files
from tiffin.vllm._log import warn
from tiffin.vllm._tensor_digests import checksum, sha256


@dataclass
class _Loaded:
    digest: str | None
    # Checksums of the host copy and of the GPU slot, taken when the adapter was first activated.
    checksums: tuple[str, str] | None = None


class AdapterMonitor:
    """Runs in the worker. vLLM has no hook for loading an adapter, so this wraps its methods."""

    def __init__(self, manager: Any, is_frozen: bool) -> None:
        self._manager = manager
        self._cache = manager._adapter_manager
        self._loaded: weakref.WeakKeyDictionary[Any, _Loaded] = weakref.WeakKeyDictionary()
        manager._load_adapter = self._load
        if not is_frozen:
            self._cache.activate_adapter = self._activate

    def digests(self) -> dict[int, str | None]:
        """The loaded adapters' digests by id, with None for one that cannot be identified."""
        return {
            lora_id: self._loaded[adapter].digest if adapter in self._loaded else None
            for lora_id, adapter in self._cache.list_adapters().items()
        }

    def detect_edits(self) -> None:
        """Checksum the adapters, and drop the digest of any that was modified in place."""
        for adapter in self._cache.list_adapters().values():
            loaded = self._loaded.get(adapter)
            if loaded is None or loaded.checksums is None:
                continue
            on_host, in_slot = loaded.checksums
            has_slot = adapter.id in self._cache.lora_index_to_id
            if checksum(_tensors(adapter)) != on_host or (
                has_slot and checksum(self._slot_tensors(adapter)) != in_slot
            ):
                loaded.digest = None

    def _load(self, request: Any) -> Any:
        # Look the method up on each call, since trainers patch the class to load from tensors.
        load = type(self._manager)._load_adapter
        is_vllm_loader = getattr(load, "__globals__", {}).get("__package__") == "vllm.lora"
        files = None
        if is_vllm_loader and type(request) is LoRARequest:
            # Resolve the path once, since a Hub branch may move between two downloads.
            request = copy.copy(request)
            path = request.lora_path = get_adapter_absolute_path(request.lora_path)
            files = adapter_files(path, request.is_3d_lora_weight)
        adapter = load(self._manager, request)
        with _ignoring_read_errors():
            if files is not None and files == adapter_files(path, request.is_3d_lora_weight):
                self._loaded[adapter] = _Loaded(files.digest)
            else:
                self._loaded[adapter] = _Loaded(_digest_of_tensors(adapter))
        return adapter

    def _activate(self, lora_id: int) -> bool:
        is_new: bool = type(self._cache).activate_adapter(self._cache, lora_id)
        adapter = self._cache.list_adapters()[lora_id] if is_new else None
        if adapter in self._loaded and self._loaded[adapter].checksums is None:
            with _ignoring_read_errors():
                digest = self._loaded.pop(adapter).digest
                checksums = checksum(_tensors(adapter)), checksum(self._slot_tensors(adapter))
                self._loaded[adapter] = _Loaded(digest, checksums)
        return is_new

    def _slot_tensors(self, adapter: Any) -> Iterator[tuple[str, torch.Tensor]]:
        slot = self._cache.lora_index_to_id.index(adapter.id)
        for path, layer in self._cache.modules.items():
            for name, stacks in vars(layer).items():
                # Skip an MoE layer's lists, which are reordered views of its tuples.
                if name.endswith("_stacked") and isinstance(stacks, tuple | torch.Tensor):
                    yield from ((path, stack[slot]) for stack in _as_list(stacks))


@contextlib.contextmanager
def _ignoring_read_errors() -> Iterator[None]:
    """Adapters load inside a step, where an exception would stop the engine."""
    try:
        yield
    except Exception as error:
        warn("adapter", "an adapter could not be read, and skips the store: %r", error)


def _as_list(tensors: Any) -> list[torch.Tensor]:
    listed = tensors if isinstance(tensors, list | tuple) else [tensors]
    return [tensor for tensor in listed if tensor is not None]


def _tensors(adapter: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, layer in sorted(adapter.loras.items()):
        for tensor in (*_as_list(layer.lora_a), *_as_list(layer.lora_b)):
            yield f"{name} {layer.scaling}", tensor


def _digest_of_tensors(adapter: Any) -> str:
    return f"tensors {sha256(_tensors(adapter))} {adapter.is_3d_lora_weight}"
