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
from tiffin.vllm._tensors import checksum, sha256


@dataclass
class _Loaded:
    digest: str | None
    # The checksums of its copy on the host and of its slot, from when it first had a slot.
    checksums: tuple[str, str] | None = None


class AdapterWatch:
    """Lives in the worker's process. vLLM has no hook for an adapter's load, so this wraps it."""

    def __init__(self, manager: Any, is_frozen: bool) -> None:
        self._manager = manager
        self._cache = manager._adapter_manager
        self._loaded: weakref.WeakKeyDictionary[Any, _Loaded] = weakref.WeakKeyDictionary()
        manager._load_adapter = self._load
        if not is_frozen:
            self._cache.activate_adapter = self._activate

    def digests(self) -> dict[int, str | None]:
        """Of the adapters that are loaded, by id. None for one that cannot be identified."""
        return {
            number: self._loaded[adapter].digest if adapter in self._loaded else None
            for number, adapter in self._cache.list_adapters().items()
        }

    def look_for_edits(self) -> None:
        """Reads the adapters' tensors. One that was written to in place loses its digest."""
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
        # It is looked up now, since trainers replace it in the class to load from tensors.
        load = type(self._manager)._load_adapter
        is_vllms = getattr(load, "__globals__", {}).get("__package__") == "vllm.lora"
        files = None
        if is_vllms and type(request) is LoRARequest:
            # It is resolved once, since a branch of the hub may move between two downloads.
            request = copy.copy(request)
            path = request.lora_path = get_adapter_absolute_path(request.lora_path)
            files = adapter_files(path, request.is_3d_lora_weight)
        adapter = load(self._manager, request)
        with _leaving_it_unidentified():
            if files is not None and files == adapter_files(path, request.is_3d_lora_weight):
                self._loaded[adapter] = _Loaded(files.digest)
            else:
                self._loaded[adapter] = _Loaded(_digest_of_tensors(adapter))
        return adapter

    def _activate(self, lora_id: int) -> bool:
        is_new: bool = type(self._cache).activate_adapter(self._cache, lora_id)
        adapter = self._cache.list_adapters()[lora_id] if is_new else None
        if adapter in self._loaded and self._loaded[adapter].checksums is None:
            with _leaving_it_unidentified():
                digest = self._loaded.pop(adapter).digest
                checksums = checksum(_tensors(adapter)), checksum(self._slot_tensors(adapter))
                self._loaded[adapter] = _Loaded(digest, checksums)
        return is_new

    def _slot_tensors(self, adapter: Any) -> Iterator[tuple[str, torch.Tensor]]:
        slot = self._cache.lora_index_to_id.index(adapter.id)
        for path, layer in self._cache.modules.items():
            for name, stacks in vars(layer).items():
                # The lists of an MoE layer are views of its tuples, in another order.
                if name.endswith("_stacked") and isinstance(stacks, tuple | torch.Tensor):
                    yield from ((path, stack[slot]) for stack in _each(stacks))


@contextlib.contextmanager
def _leaving_it_unidentified() -> Iterator[None]:
    """This runs inside a step, where an exception would stop the engine."""
    try:
        yield
    except Exception as error:
        warn("adapter", "an adapter could not be read, and skips the store: %r", error)


def _each(tensors: Any) -> list[torch.Tensor]:
    listed = tensors if isinstance(tensors, list | tuple) else [tensors]
    return [tensor for tensor in listed if tensor is not None]


def _tensors(adapter: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, layer in sorted(adapter.loras.items()):
        for tensor in (*_each(layer.lora_a), *_each(layer.lora_b)):
            yield f"{name} {layer.scaling}", tensor


def _digest_of_tensors(adapter: Any) -> str:
    return f"tensors {sha256(_tensors(adapter))} {adapter.is_3d_lora_weight}"
