"""Runs a Transformers model to detect the RoPE that each layer applies to its cache.

A lone token attends only to itself, so in every layer its KV at one position is a rotation of its
KV at another.
"""

from typing import Any

import torch

from tiffin import kv
from tiffin._adapter.rope import fit_rotary
from tiffin.hf import _layers
from tiffin.hf._devices import transfer_device
from tiffin.hf._probe import (
    CacheShape,
    UnsupportedModel,
    base_of,
    empty_cache,
    forward_takes,
    has_activated_lora,
    in_eval_mode,
    prefill,
    refuse,
    rotary_limits,
    text_config,
)
from tiffin.hf._prompt_buffer import PromptKvBuffer, buffers_from_cache

Rotaries = dict[tuple[int, str], kv.Rotary | None]  # Keyed by layer and part.

_FAR_POSITION = 30_011
_PROBE_TOKENS = 8


def find_rotaries(model: Any, shape: CacheShape) -> Rotaries:
    """Raises `UnsupportedModel` if this model's KV cannot be moved."""
    _check_movable(model, shape)
    longest = getattr(text_config(model), "max_position_embeddings", _FAR_POSITION)
    far = min(longest, _FAR_POSITION) - 1
    positions = torch.tensor([0, 1, 5, 29, far], device="cpu").clamp(max=far)
    try:
        with in_eval_mode(model):
            lone = _lone_token(model, shape, positions)
            with torch.device("cpu"):
                rotaries = {
                    (index, part): _detect(model, index, tensor[0], positions)
                    for index, parts in sorted(lone.layers.items())
                    for part, tensor in parts.items()
                }
            _check_scattered_passes(model, shape)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, UnsupportedModel):
            raise
        refuse(model, f"it cannot compute chosen tokens ({type(error).__name__}: {error})")
    if not any(rotaries.values()):
        refuse(model, "it has no rotary positions, so its KV cannot be moved")
    return rotaries


def _check_movable(model: Any, shape: CacheShape) -> None:
    config = text_config(model)
    kinds = set(getattr(config, "layer_types", None) or ())
    if any(kind.is_state for kind in shape.layers):
        refuse(model, "recurrent state cannot be moved")
    if others := kinds - {"full_attention", "sliding_attention"}:
        refuse(model, f"KV cannot be moved in {', '.join(sorted(others))}")
    if has_activated_lora(model):
        refuse(model, "an activated LoRA changes a document's KV with the text around it")
    if rotary_limits(model)[0] < float("inf"):
        refuse(model, "its rotary scaling depends on the length, so its KV cannot be moved")
    if not forward_takes(model, "position_ids") or not _frequencies_of(model):
        refuse(model, "it has no rotary frequencies, so its KV cannot be moved")
    if config._attn_implementation not in ("sdpa", "eager"):
        refuse(model, "moved KV needs attn_implementation='sdpa' or 'eager'")
    if any(transfer_device(device) != device for device in set(shape.devices.values())):
        refuse(model, "moved KV needs every layer on the CPU, or on CUDA with Tiffin's back end")


def _frequencies_of(model: Any) -> set[tuple[float, ...]]:
    return {
        tuple(buffer.float().tolist())
        for name, buffer in base_of(model).named_buffers()
        if name.endswith("inv_freq") and "original" not in name and buffer.ndim == 1
    }


def _lone_token(model: Any, shape: CacheShape, positions: torch.Tensor) -> PromptKvBuffer:
    """Compute one token alone at each position, and return the results in consecutive slots."""
    token, first = torch.tensor([[3], [0]], device="cpu")
    results = PromptKvBuffer.empty(model, shape, token.expand(len(positions)))
    for slot, position in enumerate(positions):
        alone = PromptKvBuffer.empty(model, shape, token)
        alone.compute(first, position[None])
        for index, parts in alone.layers.items():
            for part, tensor in parts.items():
                results.layers[index][part][:, :, slot] = tensor[:, :, 0]
    return results


def _detect(
    model: Any, index: int, observed: torch.Tensor, positions: torch.Tensor
) -> kv.Rotary | None:
    """`observed` is [heads, positions, width]."""
    tolerance = torch.tensor(_tolerance(observed.dtype), dtype=torch.float32)
    observed = observed.float().cpu().transpose(0, 1)
    if bool((observed == observed[0]).all()):
        return None
    rotary, fits = fit_rotary(observed, positions, sorted(_frequencies_of(model)), tolerance)
    if not fits:
        refuse(model, f"layer {index} depends on position in a way that no rotation explains")
    return rotary


def _tolerance(dtype: torch.dtype) -> float:
    return max(2e-3, 16 * _layers.rounding_error(dtype))


def _check_scattered_passes(model: Any, shape: CacheShape) -> None:
    tokens, cache = torch.arange(1, _PROBE_TOKENS + 1, device="cpu"), empty_cache(model)
    _layers.keep_all_tokens(cache)
    prefill(model, cache, tokens[None], 0)
    buffer = PromptKvBuffer(
        model, buffers_from_cache(cache, shape, 1, len(tokens), len(tokens)), tokens
    )
    buffer.compute(torch.arange(1, len(tokens), 3, device="cpu"))
    for index, parts in buffer.layers.items():
        for part, tensor in _layers.token_parts(cache.layers[index]).items():
            if _layers.differ(tensor, parts[part], _tolerance(tensor.dtype)):
                refuse(model, "it does not follow the mask and the positions that it is given")
