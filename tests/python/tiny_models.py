"""Transformers' own model classes, with small seeded weights."""

import torch
import transformers

VOCABULARY = 200
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}


def tiny(model_type="llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **{**_COMMON, **settings})
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokens(count, seed=0, rows=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (rows, count), generator=generator)
