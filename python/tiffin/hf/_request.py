"""Reads the arguments of `generate`, to find out whether tokens alone decide the KV."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import GenerationConfig

from tiffin.hf._probe import base_of, exact_length_limit, forward_takes, unmasked_window

# Arguments of `generate` that never reach the model's cache.
_HARMLESS_ARGUMENTS = {
    "attention_mask",
    "generation_config",
    "logits_processor",
    "logits_to_keep",
    "negative_prompt_attention_mask",
    "negative_prompt_ids",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "synced_gpus",
    "tokenizer",
}
# Settings that bring their own cache, change the prompt, or return something for each token of it.
_BYPASSING_SETTINGS: tuple[str, ...] = (
    "assistant_early_exit",
    "constraints",
    "dola_layers",
    "force_words_ids",
    "output_attentions",
    "output_hidden_states",
    "penalty_alpha",
    "prompt_lookup_num_tokens",
    "speculation_type",
    "token_healing",
    "use_mtp",
)
# In Transformers 5.17 a chunked prefill starts at the first token, whatever the cache holds.
if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 25):
    _BYPASSING_SETTINGS += ("prefill_chunk_size",)


class Bypass(Exception):
    """The call must run without the store. The message says why."""


@dataclass(frozen=True)
class Request:
    tokens: torch.Tensor  # [rows, columns], on the CPU.
    padding: list[int]  # The masked columns at the left of each row.
    copies: int  # Beams or samples: `generate` repeats each row this often.
    has_beams: bool


@functools.cache
def _setting_names() -> frozenset[str]:
    return frozenset(vars(GenerationConfig()))


class _Settings:
    """Looks settings up in the order in which `generate` does."""

    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self._configs = (arguments.get("generation_config"), base_of(model).generation_config)

    def __getitem__(self, name: str) -> Any:
        if name in self._arguments:
            return self._arguments[name]
        values = (getattr(config, name, None) for config in self._configs)
        return next((value for value in values if value is not None), None)


def read_request(model: Any, input_ids: Any, arguments: dict[str, Any], has_state: bool) -> Request:
    known = _HARMLESS_ARGUMENTS | _setting_names()
    for name, value in arguments.items():
        if value is not None and name not in known:
            raise Bypass(f"{name} is given")
    if not isinstance(input_ids, torch.Tensor) or input_ids.ndim != 2 or input_ids.numel() == 0:
        raise Bypass("input_ids is not a tensor of [rows, tokens]")
    if model.training or base_of(model).training:
        raise Bypass("the model is in training mode; call model.eval()")

    settings = _Settings(model, arguments)
    for name in _BYPASSING_SETTINGS:
        if settings[name]:
            raise Bypass(f"{name} is set")
    if settings["use_cache"] is False:
        raise Bypass("use_cache is False")
    if settings["cache_implementation"] is not None:
        raise Bypass("cache_implementation is set")
    if _longest_output(input_ids.shape[1], settings) > exact_length_limit(model):
        raise Bypass("at this length the model's rotary scaling changes the KV of every token")
    if _longest_output(input_ids.shape[1], settings) > unmasked_window(model):
        raise Bypass("the length is beyond a window that this model's mask does not apply")

    tokens = input_ids.cpu()
    padding = _left_padding(_mask(tokens, settings))
    if any(padding) and not forward_takes(model, "position_ids"):
        raise Bypass("padding may shift this model's positions")
    if any(padding) and has_state:
        raise Bypass("padding passes through this model's recurrent state")
    beams = settings["num_beams"] or 1
    return Request(tokens, padding, max(beams, settings["num_return_sequences"] or 1), beams > 1)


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
