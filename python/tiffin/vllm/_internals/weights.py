"""Identifies the model that a worker holds, by its tensors and its code."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.weight_checksum import _tensors as inner_tensors

from tiffin.errors import InvalidArgument
from tiffin.vllm._internals.patches import CodeMonitor
from tiffin.vllm._internals.settings import environment_that_shapes_kv
from tiffin.vllm._internals.version import computes_alike_in_all_versions, installed_version
from tiffin.vllm._internals.weight_sums import weight_sums
from tiffin.vllm._messages import VERSION_PROPERTY, ModelState
from tiffin.vllm._tensor_digests import checksum

# Other non-persistent buffers are scratch space, which every step overwrites.
_ROTARY_BUFFER = re.compile("cos_sin|freq")
_LAYER_NUMBER = re.compile(r"\.\d+\b")
_MATRIX = re.compile(r"(?!.*(scale|bias|zero|shape|idx)).*weight")


class ModelMonitor:
    """Runs in the worker. `has_revision` is true if the user has set `revision`."""

    def __init__(self, worker: Any, has_revision: bool) -> None:
        self._worker = worker
        self._code = CodeMonitor(_parts(self._layers()), has_revision)
        self._environment = environment_that_shapes_kv()
        self._sums: frozenset[tuple[str, str, int]] | None = None

    def state(self) -> ModelState:
        """Reads all the weights. Raises `InvalidArgument` if the model cannot be identified."""
        if self._worker.has_incomplete_weight_update():
            raise InvalidArgument("a weight update is not complete")
        layers = self._layers()
        parts = _parts(layers)
        constants = [
            (name, type(part).__qualname__, _constants(part)) for name, part in parts.items()
        ]
        gap, unread = _unread_layers(self._worker.vllm_config)
        read = {name: layer for name, layer in layers.items() if not re.search(unread, name)}
        hidden = next((name for name, layer in read.items() if _hides_weights(layer)), None)
        if hidden is not None:
            gap = f"the weights of {hidden} are packed for a kernel"
        if self._sums is None:
            self._sums = frozenset(
                entry
                for name in ("model", "draft")
                if name in read
                for entry in weight_sums(name, read[name])
            )
        tensors = list(_tensors(read))
        properties = frozenset((*self._code_properties(parts), *_model_constants(layers, tensors)))
        weights = hashlib.sha256(repr([constants, checksum(tensors)]).encode()).hexdigest()
        return ModelState(properties, self._sums, weights, gap)

    def _code_properties(self, parts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        modules = {cls.__module__ for part in parts.values() for cls in type(part).__mro__}
        if not computes_alike_in_all_versions(modules):
            yield VERSION_PROPERTY, installed_version()
        # vLLM runs many models through Transformers' code.
        if any(type(part).__module__.startswith("transformers.") for part in parts.values()):
            yield "Transformers version", transformers.__version__
        yield "float32 matmul precision", torch.get_float32_matmul_precision()
        yield from ((f"variable {name}", value) for name, value in self._environment)
        yield from (("code from outside vLLM", text) for text in self._code.describe(parts))

    def _layers(self) -> dict[str, nn.Module]:
        models = {"model": self._worker.get_model(), "draft": self._worker.get_draft_model()}
        return {
            name: layer
            for prefix, model in models.items()
            if model is not None
            for name, layer in model.named_modules(prefix=prefix, remove_duplicate=False)
        }


def _model_constants(
    layers: Mapping[str, nn.Module], tensors: Iterable[tuple[str, torch.Tensor]]
) -> Iterator[tuple[str, str]]:
    """What vLLM derives from the config, and all ranks hold alike: scales, epsilons and RoPE.

    A version of vLLM that derives them differently computes other KV from the same files.
    """
    for path, layer in layers.items():
        for name, value in vars(layer).items():
            if (isinstance(value, float) and not name.startswith("_")) or name == "is_neox_style":
                yield f"constant {_LAYER_NUMBER.sub('.N', path)}.{name}", repr(value)
    digests: dict[int, str] = {}  # Most layers share one table.
    for name, tensor in tensors:
        if _ROTARY_BUFFER.search(name.rpartition(".")[2]):
            if id(tensor) not in digests:
                digests[id(tensor)] = checksum([("", tensor)])[:16]
            yield f"table {_LAYER_NUMBER.sub('.N', name)}", digests[id(tensor)]


def _parts(layers: Mapping[str, nn.Module]) -> dict[str, Any]:
    """The layers, and the helper objects that they delegate their arithmetic to."""
    helpers = {
        f"{name}.{role}": helper
        for name, layer in layers.items()
        for role in ("impl", "quant_method")
        if (helper := vars(layer).get(role)) is not None
    }
    return {**layers, **helpers}


def _constants(part: Any) -> list[tuple[str, float]]:
    """Floats such as scales and epsilons. Integers are mostly buffer and batch sizes."""
    attributes = getattr(part, "__dict__", {})
    return sorted((name, value) for name, value in attributes.items() if isinstance(value, float))


def _unread_layers(config: Any) -> tuple[str, str]:
    """Return why some layers' tensors cannot be checksummed, and a regex for those layers."""
    parallel = config.parallel_config
    if config.offload_config.prefetch.offload_group_size:
        return "offloaded layers share one buffer", ""
    if config.engram_config is not None:
        return "Engram's tables lie outside the model", r"(?i)engram|ngram|\.experts\b"
    if parallel.enable_eplb or (config.model_config.is_moe and parallel.data_parallel_size > 1):
        return "experts lie in other engines, or move between ranks", r"\.experts\b"
    return "", "^$"


def _tensors(layers: Mapping[str, nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
    for path, layer in layers.items():
        buffers = (
            (name, buffer)
            for name, buffer in layer.named_buffers(recurse=False)
            if name not in layer._non_persistent_buffers_set
            or (buffer.is_floating_point() and (buffer.ndim == 0 or _ROTARY_BUFFER.search(name)))
        )
        for name, tensor in (*layer.named_parameters(recurse=False), *buffers):
            if tensor.is_meta:
                raise InvalidArgument(f"{path}.{name} is not loaded")
            yield from inner_tensors(f"{path}.{name}", tensor)


def _hides_weights(layer: nn.Module) -> bool:
    """Some kernels keep a private copy of a layer's matrix, and vLLM then frees the parameter."""
    if vars(layer).get("quant_method") is None or isinstance(layer, AttentionLayerBase):
        return False
    sizes = [
        sum(tensor.numel() for _, tensor in inner_tensors(name, parameter))
        for name, parameter in layer.named_parameters(recurse=False)
        if _MATRIX.match(name)
    ]
    return not (sizes and all(sizes))
