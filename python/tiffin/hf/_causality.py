"""Detects models in which a token's KV depends on more than the tokens before it.

A model is checked once for each identity, which covers every attribute that is read here.
"""

from collections.abc import Iterator
from typing import Any

import torch

from tiffin.hf import _layers
from tiffin.hf._probe import CacheShape, adapter_configs, require_eval_mode, run_probe, text_config
from tiffin.hf._reuse import Bypass

_TOKENS = 24
_SHARED_TOKENS = 2
# The PEFT methods that transform each token independently. This excludes X-LoRA, which runs the
# model twice, Lily, which averages over tokens, and the methods that add tokens or state.
_TOKENWISE_ADAPTERS = frozenset(
    """ADALORA ADAMSS ADAPTION_PROMPT BEFT BOFT BONE C3A DEFT DELORA FOURIERFT FROD GLORA GRALORA
    HIRA HRA IA3 LN_TUNING LOHA LOKR LORA MISS OFT OSF PACA PEANUT PSOFT RANDLORA ROAD SHIRA
    SUPERTUNING TINYLORA TRAINABLE_TOKENS UNILORA VBLORA VERA WAVEFT""".split()  # noqa: SIM905
)
_EXPERT_CAPACITIES = ("capacity_factor", "eval_capacity_factor", "expert_capacity")


def check_causality(model: Any, shape: CacheShape, has_custom_code: bool) -> None:
    """Raises `Bypass` if a prefix's KV could differ between two prompts."""
    require_eval_mode(model)
    for reason in _known_reasons(model):
        raise Bypass(reason)
    vocabulary = getattr(text_config(model), "vocab_size", _TOKENS)
    varied = torch.arange(1, _TOKENS + 1, device="cpu")[None] % vocabulary
    uniform = torch.where(
        torch.arange(_TOKENS, device="cpu") < _SHARED_TOKENS, varied, varied[0, 0]
    )
    is_training = any(module.training for module in model.modules())
    # Dropout must not consume the random numbers that the caller seeded for sampling.
    gpus = {device for device in shape.devices.values() if device.type == "cuda"}
    with torch.random.fork_rng(gpus, enabled=is_training):
        first, again, other = (_kv(run_probe(model, each)) for each in (varied, varied, uniform))
    if is_training and not all(map(torch.equal, first.values(), again.values())):
        raise Bypass("a layer is in training mode; call model.eval()")
    for (index, part), tensor in first.items():
        ours, repeated, theirs = (
            each[index, part][:, :, :_SHARED_TOKENS] for each in (first, again, other)
        )
        tolerance = _tolerance(tensor)
        if index == 0:
            # No MoE router precedes layer 0, so runs of one shape differ only by kernel noise. This
            # tighter tolerance detects a quantisation scale that all tokens share.
            noise = float((ours.float() - repeated.float()).norm() / ours.float().norm())
            tolerance = max(1e-5, _layers.rounding_error(tensor.dtype) / 4, 4 * noise)
        if _layers.differ(ours, theirs, tolerance):
            raise Bypass("a token's KV depends on the tokens after it")
    if has_custom_code and not shape.resumes_by_token:
        in_parts = _kv(run_probe(model, varied, split_at=_TOKENS // 2))
        if any(
            _layers.differ(each, in_parts[key], _tolerance(each)) for key, each in first.items()
        ):
            raise Bypass("a token's KV depends on which tokens are computed together with it")


def _kv(cache: Any) -> dict[tuple[int, str], torch.Tensor]:
    return {
        (index, part): tensor
        for index, layer in enumerate(cache.layers)
        for part, tensor in _layers.token_parts(layer).items()
    }


def _tolerance(tensor: torch.Tensor) -> float:
    return max(1e-3, 32 * _layers.rounding_error(tensor.dtype))


def _known_reasons(model: Any) -> Iterator[str]:
    """Yield the non-causal dependencies that a short probe prompt might not reveal."""
    for path, module in model.named_modules():
        fields = vars(module)
        for name, config in (fields.get("peft_config") or {}).items():
            if (kind := config.peft_type.name) not in _TOKENWISE_ADAPTERS:
                yield f"{kind} adapters may make a token's KV depend on other tokens"
            if getattr(config, "alora_invocation_tokens", None) and (
                name not in adapter_configs(model)
            ):
                yield f"{path} has an activated LoRA, but is only a part of the model"
        if any(map(fields.get, _EXPERT_CAPACITIES)) and fields.get("drop_tokens", True):
            yield f"{path} limits the tokens for each expert, so they affect each other"
        if type(module).__name__ == "Linear8bitLt" and module.state.threshold > 0:
            yield "LLM.int8() chooses outliers over all tokens; load with llm_int8_threshold=0"
