"""Parses the arguments of `generate`, to find what affects the KV besides the tokens."""

import dataclasses
import functools
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers import GenerationConfig

from tiffin.hf._probe import (
    adapter_configs,
    base_of,
    forward_takes,
    has_custom_positions,
    has_rope_deltas,
    has_state,
    require_eval_mode,
    rotary_limits,
    unmasked_window,
)
from tiffin.hf._reuse import Bypass

_NO_LIMIT = sys.maxsize
# Arguments of `generate` that cannot affect the cache, or that are checked below.
_KNOWN_ARGUMENTS = {
    "adapter_names",
    "attention_mask",
    "generation_config",
    "logits_processor",
    "logits_to_keep",
    "mm_token_type_ids",
    "moe_mm_token_type_ids",
    "negative_prompt_attention_mask",
    "negative_prompt_ids",
    "position_ids",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "synced_gpus",
    "token_type_ids",
    "tokenizer",
}
# Settings that use their own cache, or change the prompt.
_BYPASSING_SETTINGS: tuple[str, ...] = (
    "assistant_early_exit",
    "constraints",
    "dola_layers",
    "force_words_ids",
    "prompt_lookup_num_tokens",
    "speculation_type",
    "token_healing",
    "use_mtp",
)
# In Transformers 5.17 a chunked prefill starts at the first token, whatever the cache holds.
if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 25):
    _BYPASSING_SETTINGS += ("prefill_chunk_size",)
# Transformers itself creates a dynamic cache for these.
_DYNAMIC_CACHES = (None, "dynamic", "hybrid")
# These hold the same KV as a dynamic cache, in preallocated memory.
_STATIC_CACHES = ("hybrid_chunked", "sliding_window", "static")
# In these models `token_type_ids` marks the tokens of images.
_TYPES_MARK_IMAGES = {"gemma3", "gemma3n"}
# These models add an embedding of each token's type. In others, such as PaliGemma, the types select
# the tokens that attend to later ones.
_TYPES_ARE_EMBEDDED = {"codegen", "ctrl", "gpt2", "gpt_bigcode", "gpt_neo", "gptj"}


@dataclass(frozen=True)
class GenerateRequest:
    tokens: torch.Tensor  # [rows, columns], on the CPU.
    padding: list[int]  # The number of masked columns at the left of each row.
    copies: int  # How often `generate` repeats each row, for beams or samples.
    has_beams: bool
    arguments: dict[str, Any]  # The arguments for `generate`, except for the cache.
    # For each row, whatever else affects its KV. It is hashed into the keys.
    variants: list[str]
    # From this column on, the KV differs from that of the same tokens in another prompt.
    limit: int = _NO_LIMIT
    # Arguments for the forward passes that Tiffin runs itself.
    forward_arguments: dict[str, Any] = field(default_factory=dict)
    # Phi-3's `generate` discards a short cache when the prompt is long.
    needs_own_prefill: bool = False

    def with_variant(self, variants: list[str], **changes: Any) -> "GenerateRequest":
        joined = [f"{old}{new!r}" for old, new in zip(self.variants, variants, strict=True)]
        return dataclasses.replace(self, variants=joined, **changes)


@functools.cache
def _setting_names() -> frozenset[str]:
    return frozenset(vars(GenerationConfig()))


class _Settings:
    """Looks up settings with the same precedence as `generate`."""

    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self.configs = (arguments.get("generation_config"), model.generation_config)

    def __getitem__(self, name: str) -> Any:
        if name in self._arguments:
            return self._arguments[name]
        values = (getattr(config, name, None) for config in self.configs)
        return next((value for value in values if value is not None), None)

    def is_overridden(self, name: str) -> bool:
        """Whether this call overrides the value in the model's generation config."""
        return bool(self[name] != getattr(self.configs[1], name, None))


def read_request(model: Any, input_ids: Any, arguments: dict[str, Any]) -> GenerateRequest:
    settings = _Settings(model, arguments)
    _check_settings(model, arguments, settings)
    if not isinstance(input_ids, torch.Tensor) or input_ids.ndim != 2 or input_ids.numel() == 0:
        raise Bypass("input_ids is not a tensor of [rows, tokens]")
    tokens = input_ids.cpu()
    mask = _mask(tokens, settings)
    padding = _left_padding(mask)
    if any(padding) and not forward_takes(model, "position_ids"):
        raise Bypass("padding may shift this model's positions")
    if any(padding) and has_state(model):
        raise Bypass("padding passes through this model's recurrent state")
    beams = settings["num_beams"] or 1
    copies = max(beams, settings["num_return_sequences"] or 1)
    request = GenerateRequest(
        tokens, padding, copies, beams > 1, dict(arguments), [""] * len(tokens)
    )
    request = _with_token_types(model, request)
    request = _with_adapters(model, request, settings)
    request = _with_length(model, request, settings)
    _choose_cache(request, settings)
    _choose_positions(model, request, input_ids, mask)
    return request


def _check_settings(model: Any, arguments: dict[str, Any], settings: _Settings) -> None:
    known = _KNOWN_ARGUMENTS | _setting_names()
    for name, value in arguments.items():
        # A model's own generation config may have further fields, which the model never sees.
        is_known = name in known or any(hasattr(config, name) for config in settings.configs)
        if value is not None and not is_known:
            raise Bypass(f"{name} is given")
    require_eval_mode(model)
    for name in _BYPASSING_SETTINGS:
        if settings[name]:
            raise Bypass(f"{name} is set")
    for name in ("output_attentions", "output_hidden_states"):
        if settings[name] and settings["return_dict_in_generate"]:
            raise Bypass(f"{name} is set, which needs every token to be computed")
    if settings["penalty_alpha"] and not settings["do_sample"] and settings["top_k"] not in (0, 1):
        raise Bypass("penalty_alpha is set")


def _with_token_types(model: Any, request: GenerateRequest) -> GenerateRequest:
    """Processors also return token types for plain text, where they are all 0."""
    kind = base_of(model).config.model_type
    for name in ("mm_token_type_ids", "moe_mm_token_type_ids", "token_type_ids"):
        types = request.arguments.get(name)
        if types is None:
            continue
        is_text = isinstance(types, torch.Tensor) and types.shape == request.tokens.shape
        if not (is_text and not types.any() and forward_takes(model, name)):
            raise Bypass(f"{name} is given, and is not that of plain text")
        if name != "token_type_ids" or kind in _TYPES_MARK_IMAGES:
            del request.arguments[name]
        elif kind in _TYPES_ARE_EMBEDDED:
            request = request.with_variant(["token type 0"] * len(types))
        else:
            raise Bypass("token_type_ids may let this model's tokens attend to later ones")
    return request


def _with_adapters(model: Any, request: GenerateRequest, settings: _Settings) -> GenerateRequest:
    configs, names = adapter_configs(model), request.arguments.get("adapter_names")
    if names is not None:
        is_list = isinstance(names, list | tuple) and len(names) == len(request.tokens)
        if not (configs and is_list and all(name in ("__base__", *configs) for name in names)):
            raise Bypass("adapter_names does not name an adapter for each row")
        request = request.with_variant(
            [f"adapter {name}" for name in names], forward_arguments={"adapter_names": names}
        )
    # An activated LoRA applies only to the tokens from its last invocation on.
    limit = request.limit
    for config in configs.values():
        invocation = getattr(config, "alora_invocation_tokens", None)
        if invocation and len(invocation) <= request.tokens.shape[1]:
            windows = request.tokens.unfold(1, len(invocation), 1)
            for row in (windows == torch.tensor(invocation, device="cpu")).all(2):
                limit = min([limit, *row.nonzero()[-1:, 0].tolist()])
    if limit < _NO_LIMIT and settings["prefill_chunk_size"]:
        raise Bypass("an activated LoRA is invoked, and prefill_chunk_size is set")
    return dataclasses.replace(request, limit=limit)


def _with_length(model: Any, request: GenerateRequest, settings: _Settings) -> GenerateRequest:
    columns, (short, long) = request.tokens.shape[1], rotary_limits(model)
    window = unmasked_window(model)
    if columns > window:
        raise Bypass("the length is beyond a window that this model's mask does not apply")
    request = dataclasses.replace(request, limit=int(min(request.limit, window)))
    if columns <= short:
        # The answer may grow past the limit, but that does not change the KV before it.
        return dataclasses.replace(request, limit=int(min(request.limit, short)))
    # LongRoPE uses a second set of frequencies for every pass that extends beyond its limit.
    is_one_pass = not (settings["prefill_chunk_size"] or any(request.padding) or has_state(model))
    if columns - 1 > long and is_one_pass and request.limit == _NO_LIMIT:
        return request.with_variant(["long rotary"] * len(request.tokens), needs_own_prefill=True)
    raise Bypass("at this length the model's rotary scaling changes the KV of every token")


def _choose_cache(request: GenerateRequest, settings: _Settings) -> None:
    """Replace the model's default cache with a dynamic one, if that leaves the output unchanged."""
    kind = settings["cache_implementation"]
    is_replaceable = kind in _STATIC_CACHES and not settings.is_overridden("cache_implementation")
    if kind not in _DYNAMIC_CACHES and not is_replaceable:
        raise Bypass(f"cache_implementation is {kind!r}")
    if kind is not None:
        request.arguments["cache_implementation"] = None
    if settings["use_cache"] is False:
        # Without a cache each step recomputes all tokens, which gives other KV beyond the limit.
        longest = _longest_output(request.tokens.shape[1], settings)
        if settings.is_overridden("use_cache") or longest > request.limit:
            raise Bypass("use_cache is False")
        request.arguments["use_cache"] = True


def _choose_positions(
    model: Any, request: GenerateRequest, input_ids: torch.Tensor, mask: torch.Tensor
) -> None:
    base, given = base_of(model), request.arguments.get("position_ids")
    if given is not None:
        has_usual = forward_takes(model, "position_ids") and not has_custom_positions(model)
        is_tensor = isinstance(given, torch.Tensor) and given.shape == mask.shape
        if not (has_usual and is_tensor and (given.cpu() == mask.cumsum(1) - 1)[mask == 1].all()):
            raise Bypass("position_ids is given, and does not count the tokens from 0")
    elif has_rope_deltas(model):
        # With a filled cache, M-RoPE would add the offset left by the last image prompt.
        request.arguments["position_ids"] = base._prepare_position_ids_for_generation(
            input_ids, {"attention_mask": mask.to(input_ids.device)}
        )


def _longest_output(columns: int, settings: _Settings) -> int:
    default_new_tokens = 20
    if settings["max_new_tokens"] is not None:
        return int(columns + settings["max_new_tokens"])
    return int(max(settings["max_length"] or 0, columns + default_new_tokens))


def _mask(tokens: torch.Tensor, settings: _Settings) -> torch.Tensor:
    """The given mask, or the one that `generate` infers from the padding token."""
    given = settings["attention_mask"]
    if given is not None:
        if not isinstance(given, torch.Tensor) or given.shape != tokens.shape:
            raise Bypass("attention_mask does not have the shape of input_ids")
        return given.cpu().long()
    pad, end = settings["pad_token_id"], settings["eos_token_id"]
    if pad is None or (
        end is not None and int(pad) in torch.as_tensor(end, device="cpu").view(-1).tolist()
    ):
        return torch.ones_like(tokens)
    return (tokens != int(pad)).long()


def _left_padding(mask: torch.Tensor) -> list[int]:
    rows, columns = mask.shape
    if (mask.numpy() == 1).all():
        return [0] * rows
    padding = (mask == 0).sum(dim=1)
    unpadded = torch.arange(columns, device="cpu") >= padding[:, None]
    if not torch.equal(mask, unpadded.to(mask.dtype)):
        raise Bypass("the attention mask has gaps other than padding at the left")
    return padding.tolist()
