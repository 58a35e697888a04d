"""The harness's executor and LoRA cache, with the parts of vLLM's that the connector uses."""

import json
from collections import OrderedDict
from types import SimpleNamespace

import safetensors.torch
import torch
from vllm.config import LoRAConfig
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LRUCacheLoRAModelManager
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.v1.serial_utils import run_method

ADAPTER_CONFIG = {"r": 1, "lora_alpha": 1, "target_modules": ["v_proj"]}


def adapter_tensors(value):
    return {
        f"base_model.model.layer.v_proj.lora_{half}.weight": torch.full((1, 1), float(value))
        for half in "AB"
    }


def adapter(number, folder, value=None, name="adapter", **options):
    """A request for an adapter. With a `value`, its weights are first written to the folder."""
    if value is not None:
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(ADAPTER_CONFIG))
        safetensors.torch.save_file(adapter_tensors(value), folder / "adapter_model.safetensors")
    return LoRARequest(name, number, str(folder), **options)


class Executor:
    def __init__(self, ranks):
        self._ranks = ranks

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        return [run_method(rank, method, args, kwargs or {}) for rank in self._ranks]


class AdapterCache(LRUCacheLoRAModelManager):
    """Holds two adapters of one number each, and has a slot for each."""

    capacity = lora_slots = 2
    supported_lora_modules = ("v_proj",)
    model = moe_ep_load_spec = unsupported_lora_modules = None

    def __init__(self):
        self.packed_modules_mapping = {}
        self.lora_index_to_id = [None] * self.capacity
        self.slots = torch.zeros(self.capacity, 1, 1)
        self.modules = {"layer.v_proj": SimpleNamespace(lora_a_stacked=(self.slots,))}
        self._adapters = OrderedDict()

    def __len__(self):
        return len(self._adapters)

    def value_of(self, number):
        return self.slots[self.lora_index_to_id.index(number)].item()

    def list_adapters(self):
        return dict(self._adapters)

    def get_adapter(self, number):
        self._adapters.move_to_end(number)
        return self._adapters[number]

    def add_adapter(self, lora):
        self._adapters[lora.id] = lora
        return True

    def remove_adapter(self, number):
        self.lora_index_to_id = [None if own == number else own for own in self.lora_index_to_id]
        return self._adapters.pop(number, None) is not None

    def remove_oldest_adapter(self):
        return self.remove_adapter(next(iter(self._adapters)))

    def activate_adapter(self, lora_id):
        if lora_id in self.lora_index_to_id:
            return False
        slot = self.lora_index_to_id.index(None)
        self.lora_index_to_id[slot] = lora_id
        self.slots[slot] = self._adapters[lora_id].loras["layer.v_proj"].lora_a
        return True

    def _accept(self, lora):
        pass

    _validate_moe_lora_format = _validate_classification_head_lora = _accept
    warn_disabled_embedding_modules = _accept


def adapter_manager(config):
    """vLLM's own LoRA manager, which decides when to read an adapter's files."""
    manager = LRUCacheWorkerLoRAManager.__new__(LRUCacheWorkerLoRAManager)
    manager.lora_config = LoRAConfig(lora_dtype=torch.float32)
    manager.vocab_size, manager.max_position_embeddings = config.model_config.get_vocab_size(), 512
    manager._lora_model_cls, manager._adapter_manager = LoRAModel, AdapterCache()
    return manager
