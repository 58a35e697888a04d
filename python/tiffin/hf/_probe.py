"""Finds out what a model's cache looks like by running it, and refuses those we cannot serve."""

import inspect
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from tiffin.errors import InvalidArgument

_PROBE_TOKENS = 6
# A window's layer keeps all its tokens here, and the model's mask hides those outside the window.
_ATTENTION_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_STATELESS_LAYERS = ("DummyLayer",)


class UnsupportedModel(InvalidArgument):
    """The model's cache cannot be stored and loaded exactly."""


@dataclass(frozen=True)
class TensorKind:
    """The keys or the values of some layers, each `[batch, heads, tokens, width]`."""

    part: str
    heads: int
    width: int
    dtype: torch.dtype


@dataclass(frozen=True)
class CacheShape:
    layers: dict[TensorKind, list[int]]
    devices: dict[int, torch.device]


def base_of(model: Any) -> Any:
    """The Transformers model inside torch.compile's and PEFT's wrappers."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def refuse(model: Any, reason: str) -> NoReturn:
    raise UnsupportedModel(f"Tiffin cannot serve {type(base_of(model)).__name__}: {reason}")


def forward_takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(base_of(model).forward).parameters


def cache_argument(model: Any) -> str:
    return "cache" if forward_takes(model, "cache") else "past_key_values"


def empty_cache(model: Any) -> Any:
    cache = DynamicCache(config=base_of(model).config)
    cache.layers = [
        DynamicLayer() if type(layer).__name__ in _ATTENTION_LAYERS else layer
        for layer in cache.layers
    ]
    return cache


def exact_length_limit(model: Any) -> float:
    """Past this length some rotary scalings change, and with them the KV of every token."""
    config = base_of(model).config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [float("inf")]
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
        elif "dynamic" in parameters.get("rope_type", ""):
            limits.append(config.max_position_embeddings - 1)
    return min(limits)


def check_architecture(model: Any) -> None:
    base = base_of(model)
    if not isinstance(base, PreTrainedModel) or not base.can_generate():
        refuse(model, "it is not a Transformers model that generates; use AutoModelForCausalLM")
    if base.config.is_encoder_decoder:
        refuse(model, "it has an encoder, and only decoder-only models are served")
    kinds = {type(layer).__name__ for layer in empty_cache(model).layers}
    if others := kinds.difference(_ATTENTION_LAYERS, _STATELESS_LAYERS):
        refuse(model, f"its cache has {', '.join(sorted(others))}, not only keys and values")
    if getattr(base, "_is_stateful", False) or not forward_takes(model, cache_argument(model)):
        refuse(model, "it does not keep its state in a standard cache")
    if not forward_takes(model, "attention_mask"):
        refuse(model, "it takes no attention mask, so it cannot resume from a cache")
    if any(hasattr(module, "rope_deltas") for module in base.modules()):
        refuse(model, "it keeps its positions outside its cache")


def probe(model: Any) -> CacheShape:
    """Run two short prompts that differ in their last token."""
    tokens = torch.arange(1, _PROBE_TOKENS + 1).repeat(2, 1)
    tokens[1, -1] += 1
    cache = _run(model, tokens.to(base_of(model).device))
    shape = CacheShape({}, {})
    for number, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is None:
            continue  # It shares another layer's KV, or has none.
        for part in ("keys", "values"):
            tensor = getattr(layer, part)
            if tensor.ndim != 4 or (tensor.shape[0], tensor.shape[2]) != tokens.shape:
                refuse(model, f"layer {number} caches {list(tensor.shape)}, not one row a token")
            if _differ(tensor[0, :, :-1], tensor[1, :, :-1]):
                refuse(model, "a token's KV depends on later tokens, so no prefix can be reused")
            kind = TensorKind(part, tensor.shape[1], tensor.shape[3], tensor.dtype)
            shape.layers.setdefault(kind, []).append(number)
            shape.devices[number] = tensor.device
    if not shape.layers:
        refuse(model, "it leaves a standard cache empty")
    return shape


def _run(model: Any, tokens: torch.Tensor) -> Any:
    cache = empty_cache(model)
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            arguments = {cache_argument(model): cache, "attention_mask": torch.ones_like(tokens)}
            model(input_ids=tokens, use_cache=True, **arguments)
    except (AttributeError, IndexError, TypeError, ValueError, RuntimeError) as error:
        refuse(model, f"it does not run with a standard cache ({type(error).__name__}: {error})")
    finally:
        for module in training:
            module.training = True
    return cache


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    # Rows of one batch may be rounded differently.
    tolerance = 32 * torch.finfo(first.dtype).eps
    return bool((first.float() - second.float()).norm() > tolerance * first.float().norm())
