"""Describes a model as text: its layers, their attributes, hooks and tensors, and its configs."""

import functools
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any

import torch
import transformers
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tiffin.hf import _code
from tiffin.hf._describe_values import ValueDescriber
from tiffin.hf._probe import refuse
from tiffin.hf._weights import Offloaded, Weight

# Every layer attribute is hashed except these. They are described separately, concern only loading
# or training, or are Transformers' own bookkeeping of earlier calls.
_HARMLESS_ATTRIBUTES = (vars(torch.nn.Module()).keys() - {"training"}) | {
    "_compiled_call",
    "_ep_plan",
    "_fsdp_plan",
    "_gradient_checkpointing_func",
    "_hf_hook",
    "_is_hf_initialized",
    "_is_torch_compile",
    "_keep_in_fp32_modules",
    "_keep_in_fp32_modules_strict",
    "_kernels_device",
    "_kernels_mode",
    "_keys_to_ignore_on_load_missing",
    "_keys_to_ignore_on_load_unexpected",
    "_keys_to_ignore_on_save",
    "_last_compile_config",
    "_no_split_modules",
    "_old_forward",
    "_output_capturing_hooks_installed",
    "_pp_plan",
    "_previous_max_cache_length",
    "_require_grads_hook",
    "_require_grads_hooks",
    "_skip_keys_device_placement",
    "_tp_plan",
    "_use_kernels",
    "_weight_conversions",
    "all_tied_weights_keys",
    "hf_device_map",
    "hf_quantizer",
    "kernel_config",
    "name_or_path",
    "rope_deltas",
    "warnings_issued",
}
# These differ between copies of a model without changing its output. Weights carry their own dtype.
_HARMLESS_CONFIG = {
    "_commit_hash",
    "_name_or_path",
    "architectures",
    "dtype",
    "transformers_version",
    "use_cache",
}
_HARMLESS_ADAPTER_CONFIG = {"auto_mapping", "base_model_name_or_path", "inference_mode", "revision"}
_HARMLESS_TYPES = (transformers.GenerationConfig, transformers.PreTrainedTokenizerBase)
# The hooks that record outputs on request, and those that only make a tensor require a gradient.
_HARMLESS_HOOKS = {"output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads"}
# accelerate's hooks that move tensors between devices, and the methods that it wraps in a warning.
_MOVING_HOOKS = {"AlignDevicesHook", "CpuOffload", "ModelHook"}
_MOVING_METHODS = {"cuda", "mlu", "musa", "npu", "sdaa", "to", "xpu"}
_PREPARE_INPUTS = "prepare_inputs_for_generation"
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class ModelDescriber(ValueDescriber):
    """The description refers to each tensor by its index in `weights`, and reads no tensor."""

    def __init__(self, model: Any, has_salt: bool) -> None:
        super().__init__(has_salt)
        self.weights: list[Weight] = []
        self._model = model
        self._path: list[str] = []
        # The accelerate hook that loads the current layer's weights, and the depth of its layer.
        self._offloader: tuple[Any, int] | None = None

    def describe_hooks(self, hooks: Mapping[int, Any], owner: str) -> str:
        return ",".join(
            self.describe_hook(hook, f"{owner} has a forward hook")
            for hook in list(hooks.values())
            if not (_is_framework_function(hook) and hook.__code__.co_name in _HARMLESS_HOOKS)
        )

    def _describe_object(self, value: Any) -> str:
        if isinstance(value, torch.nn.Module):
            return self._within_hook(False, lambda: self._describe_layer(value))
        if isinstance(value, torch.Tensor):
            return self._describe_tensor(value)
        if isinstance(value, transformers.PreTrainedConfig):
            return self._describe_config(value)
        if isinstance(value, _HARMLESS_TYPES):
            return ""
        if hasattr(type(value), "is_prompt_learning") and hasattr(value, "peft_type"):
            return self.describe_fields(_without(vars(value), _HARMLESS_ADAPTER_CONFIG))
        if type(value).__name__ == "ScriptObject":
            refuse(self._model, f"{self.place} packs its weights where they cannot be read")
        return super()._describe_object(value)

    def _describe_config(self, config: Any) -> str:
        fields = dict(_without(vars(config), _HARMLESS_CONFIG), model_type=config.model_type)
        attention = config._attn_implementation
        # An implementation's name can be registered again for another function.
        functions = (
            ALL_ATTENTION_FUNCTIONS.get(attention),
            ALL_MASK_ATTENTION_FUNCTIONS.get(attention),
            ALL_EXPERTS_FUNCTIONS.get(getattr(config, "_experts_implementation", None)),
        )
        return self.describe((type(config), functions)) + self.describe_fields(fields.items())

    def _describe_layer(self, layer: Any) -> str:
        place = self.place = ".".join(self._path) or "the model"
        attributes, offloader = vars(layer), self._offloader
        tensors = {**layer._parameters, **layer._buffers}
        fields = {name: attributes[name] for name in attributes.keys() - _HARMLESS_ATTRIBUTES}
        if "rope_type" in fields:
            _drop_rotary_state(fields, tensors)
        if "dynamo_ctx" in fields and _is_from(fields.get("forward"), "torch"):
            fields = {}  # torch.compile's wrapper has only its own state, and the layer as a child.
        # PEFT sets this attribute during every call, and never restores it.
        if _is_framework_function(_code.inner_function(fields.get(_PREPARE_INPUTS))):
            del fields[_PREPARE_INPUTS]
        parts = [self.describe(type(layer))]
        if "_hf_hook" in attributes:
            parts += self._accelerate_hooks(layer, fields)
        for name in sorted(fields):
            if callable(fields[name]) and callable(getattr(type(layer), name, None)):
                parts += self._replaced_method(layer, name, fields.pop(name))
        if layer._forward_pre_hooks or layer._forward_hooks:
            hooks = [self.describe_hooks(layer._forward_pre_hooks, place)]
            hooks.append(self.describe_hooks(layer._forward_hooks, place))
            parts += [repr(hooks)] if any(hooks) else []
        for name, tensor in sorted(tensors.items()):
            if tensor is not None:
                parts.append(f"{name}={self._describe_weight(name, tensor)}")
        for name, child in list(layer._modules.items()):
            self._path.append(name)
            parts.append(f"{name}={self.describe(child)}")
            self._path.pop()
        self.place, self._offloader = place, offloader
        parts.append(self.describe_fields(fields.items()))
        return ";".join(parts)

    def _accelerate_hooks(self, layer: Any, fields: dict[str, Any]) -> list[str]:
        """Also replaces accelerate's `forward` wrapper in `fields` with the wrapped function."""
        wrapper = fields.get("forward")
        if isinstance(wrapper, functools.partial) and _is_from(wrapper.func, "accelerate"):
            fields["forward"] = layer._old_forward
        parts, pending = [], [layer._hf_hook]
        while pending:
            hook = pending.pop()
            kind = type(hook).__name__ if _is_from(type(hook), "accelerate") else None
            if kind == "SequentialHook":
                pending += hook.hooks
            elif kind not in _MOVING_HOOKS:
                parts.append(self.describe_hook(hook, f"{self.place} has a {type(hook).__name__}"))
            elif getattr(hook, "offload", False):
                self._offloader = hook, len(self._path)
        return parts

    def _replaced_method(self, layer: Any, name: str, method: Any) -> list[str]:
        usual = MethodType(getattr(type(layer), name), layer)
        if method == usual or (name in _MOVING_METHODS and _is_from(method, "accelerate")):
            return []
        function = method
        while _is_from(function, "torch") and hasattr(function, "_torchdynamo_orig_callable"):
            function = function._torchdynamo_orig_callable
        if function == usual or _is_framework_function(_code.inner_function(function)):
            return [f"{name}={self.describe(method)}"]
        return [f"{name}={self.describe_hook(method, f'{self.place} has a patched {name}')}"]

    def _describe_weight(self, name: str, tensor: torch.Tensor) -> str:
        if not tensor.is_meta:
            return self._describe_tensor(tensor)
        if self._offloader is None or type(tensor) not in _PLAIN_TENSORS:
            path = ".".join([*self._path, name])
            refuse(self._model, f"{path} has no values that can be read; load all weights")
        hook, depth = self._offloader
        self.weights.append(Offloaded(hook.weights_map, ".".join([*self._path[depth:], name])))
        return f"{len(self.weights)} {tensor.dtype} {torch.device(hook.execution_device).type}"

    def _describe_tensor(self, tensor: Any) -> str:
        kind = type(tensor)
        if kind not in _PLAIN_TENSORS and hasattr(kind, "__tensor_flatten__"):
            # The ranks of a distributed model could load prefixes of different lengths.
            if kind.__name__ == "DTensor":
                refuse(self._model, "it is distributed over several processes")
            names, context = tensor.__tensor_flatten__()
            inner_tensors = tuple(getattr(tensor, name) for name in names)
            return self.describe((kind, tensor.shape, tensor.dtype, inner_tensors, context))
        is_plain = kind in _PLAIN_TENSORS or type(tensor.detach()) is torch.Tensor
        if not is_plain or tensor.is_quantized or tensor.layout != torch.strided:
            refuse(self._model, f"{self.place} has a {kind.__name__} whose bytes cannot be read")
        if tensor.is_meta:
            return "meta"
        self.weights.append(tensor)
        parts = f"{len(self.weights)} {tensor.dtype} {tensor.device.type}"
        # bitsandbytes keeps the scales of a quantised weight in its attributes.
        extras = [field for field in vars(tensor).items() if not _is_tensor_flag(field[0])]
        if extras or kind not in _PLAIN_TENSORS:
            parts += self.describe(kind) + self.describe_fields(extras)
        return parts


def _without(fields: Mapping[str, Any], names: set[str]) -> Iterable[tuple[str, Any]]:
    return [(name, fields[name]) for name in fields.keys() - names]


def _is_tensor_flag(name: str) -> bool:
    return name.startswith(("_is_", "_dynamo_")) or name == "persistent"


def _is_from(thing: Any, package: str) -> bool:
    found = isinstance(thing, FunctionType | type) and _code.package_of(thing)
    return bool(found and found.name == package)


def _is_framework_function(thing: Any) -> bool:
    """Whether `thing` is a framework's function that wraps no function from elsewhere."""
    package = isinstance(thing, FunctionType) and _code.package_of(thing)
    if not (package and package.is_framework):
        return False
    wrapped = getattr(thing, "__wrapped__", None)
    return wrapped is None or _is_framework_function(_code.inner_function(wrapped))


def _drop_rotary_state(fields: dict[str, Any], tensors: dict[str, Any]) -> None:
    """Omit the state that a length-dependent rotary module rewrites in each pass."""
    # The order differs between processes; `rope_type` has them too.
    fields.pop("layer_types", None)
    kinds = fields["rope_type"]
    by_prefix = {f"{k}_": v for k, v in kinds.items()} if isinstance(kinds, dict) else {"": kinds}
    for prefix, kind in by_prefix.items():
        original = tensors.get(f"{prefix}original_inv_freq")
        if original is None:
            continue
        if kind == "longrope":
            tensors[f"{prefix}inv_freq"] = original
        elif "dynamic" in str(kind):
            longest = fields.pop(f"{prefix}max_seq_len_cached", 0)
            # A short prompt restores the original frequencies.
            if longest > fields.get("original_max_seq_len", sys.maxsize):
                tensors[f"{prefix}inv_freq"] = original
