"""Holds the helpers shared by the parts that run Transformers models."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
import transformers

GREEDY = {
    "max_new_tokens": 1,
    "do_sample": False,
    "return_dict_in_generate": True,
    "output_logits": True,
}
LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY_LLAMA = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def llama_config(shape: dict[str, int]) -> Any:
    return transformers.LlamaConfig(
        **shape,
        rope_parameters=dict(_LLAMA_3_ROPE),
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        bos_token_id=None,
        eos_token_id=None,
    )


def random_llama(shape: dict[str, int], device: str) -> Any:
    """Return a Llama with random weights whose logits are sensitive to the KV.

    With Transformers' default weights, attention is so even that the logits barely depend on the
    KV. Here attention scores have a standard deviation of 3, so each head selects a few tokens. The
    embeddings are as large as all layers' outputs together, so that rounding errors stay small.
    """
    torch.manual_seed(0)
    config = llama_config(shape)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear):
                gain = 3 if name.endswith("q_proj") else 1
                module.weight.normal_(std=gain * module.in_features**-0.5)
        model.get_input_embeddings().weight.normal_(std=(config.num_hidden_layers / 2) ** 0.5)
    return model.eval()


def cache_of(output: Any) -> Any:
    """Return the KV cache of a `generate` output. Its key depends on the Transformers version."""
    return output["cache" if "cache" in output else "past_key_values"]


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@contextlib.contextmanager
def logged_warnings() -> Iterator[list[str]]:
    """Collect Tiffin's warnings, which is how `tiffin.hf` reports that it took a slower path."""
    messages: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return True

    logger = logging.getLogger("tiffin")
    logger.addFilter(collect)
    try:
        yield messages
    finally:
        logger.removeFilter(collect)
