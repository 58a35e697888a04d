"""Builds Transformers' own model classes with small seeded weights, and checks their outputs."""

import torch
import transformers

from tiffin.hf import _versions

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

_ALL_HEADS = {"num_key_value_heads": 4}
_MLA = {
    **_ALL_HEADS,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "first_k_dense_replace": 2,
}
_MAMBA2 = {
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_d_state": 8,
    "mamba_n_groups": 2,
    "mamba_chunk_size": 8,
}
_DELTA_NET = {
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_hidden_layers": 4,
}
WINDOWED = {
    "mistral": {"sliding_window": 24},
    "gemma2": {"sliding_window": 24, "head_dim": 8},
    "gemma3_text": {"sliding_window": 24, "head_dim": 8, "num_hidden_layers": 7},
    "gpt_oss": {"sliding_window": 24, "head_dim": 8, "num_local_experts": 4},
    "qwen2": {"sliding_window": 24, "use_sliding_window": True, "max_window_layers": 1},
    "llama4_text": {
        "attention_chunk_size": 24,
        "head_dim": 8,
        "num_hidden_layers": 4,
        "num_local_experts": 2,
        "intermediate_size_mlp": 64,
    },
}
RECURRENT = {
    "qwen3_next": {
        **_DELTA_NET,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    "qwen3_5_text": _DELTA_NET,
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 2,
        "use_mamba_kernels": False,
    },
    "bamba": {**_MAMBA2, "attn_layer_indices": [1]},
    "falcon_h1": {**_MAMBA2, "mamba_d_ssm": 64},
    "granitemoehybrid": {**_MAMBA2, "layer_types": ["linear_attention", "full_attention"]},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        "num_hidden_layers": 3,
        "head_dim": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 8,
        "use_mamba_kernels": False,
    },
    "lfm2": {"full_attn_idxs": [1]},
    "mamba": {},
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 8},
}
ARCHITECTURES = {
    "llama": {},
    "gpt2": _ALL_HEADS,
    "qwen3": {"head_dim": 16},
    "gpt_neox": _ALL_HEADS,
    "opt": {**_ALL_HEADS, "ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.2},
    "bloom": _ALL_HEADS,
    "falcon": {},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v2": _MLA,
    "deepseek_v3": _MLA,
    "deepseek_v32": {**_MLA, "index_head_dim": 8, "index_n_heads": 2, "index_topk": 32},
    **WINDOWED,
    **RECURRENT,
}


def tiny(model_type="llama", seed=0, dtype=torch.float32, **settings):
    torch.manual_seed(seed)
    settings = {**_COMMON, **ARCHITECTURES.get(model_type, {}), **settings}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def multimodal(model_type):
    torch.manual_seed(0)
    text = {**_COMMON, "head_dim": 8}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if model_type.startswith("qwen"):
        text["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 1e4,
            "mrope_section": [2, 1, 1],
            "partial_rotary_factor": 1.0,
        }
        text |= _DELTA_NET if model_type == "qwen3_5" else {}
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    else:
        text |= {"sliding_window": 24} if model_type == "gemma3" else {}
        text["use_bidirectional_attention"] = False
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def lora(model, **settings):
    import peft  # The environment of vLLM's tests lacks it.

    layers = ["q_proj", "k_proj", "v_proj", "up_proj"]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=layers, init_lora_weights=False, **settings
    )
    return peft.get_peft_model(model, config).eval()


def check(cached, input_ids, **settings):
    """Compares tokens and logits with the bare model's. Returns the tokens reused."""
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    settings.setdefault("max_new_tokens", 6)
    torch.manual_seed(0)
    expected = cached.model.generate(input_ids, **settings)
    torch.manual_seed(0)
    actual = cached.generate(input_ids, **settings)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-3)
    return cached.last.reused_tokens


def check_bypass(cached, store, input_ids, reason, **settings):
    """Asserts that the call gives the bare model's output, and neither loads nor stores."""
    before = store.stats()
    assert check(cached, input_ids, **settings) == 0
    assert reason in cached.last.bypassed
    assert [store.stats()[name] for name in ("puts", "hits")] == [before["puts"], before["hits"]]


def spread_over_devices(monkeypatch):
    """Make the odd layers appear to be on a second device. Both devices are the CPU."""
    probe = _versions.probe

    def probe_and_spread(model):
        shape = probe(model)
        shape.devices.update({n: torch.device("cpu", 1) for n in shape.devices if n % 2})
        return shape

    monkeypatch.setattr(_versions, "probe", probe_and_spread)


def tokens(count, seed=0, rows=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (rows, count), generator=generator)
