"""Checks `tiffin plan` against the caches that Transformers allocates and published configs."""

import json
import math
import subprocess

import pytest
import torch
import transformers

from processes import PROGRAM
from tiffin import InvalidArgument, kv
from tiffin.hf._layers import state_parts, token_parts
from tiny_models import ARCHITECTURES, tiny, tokens

LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
# The published config omits the heads and the window pattern, and relies on the defaults.
GEMMA_3_4B = {
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
    },
}


def run(config, *flags, memory="40GiB"):
    text = config if isinstance(config, bytes) else json.dumps(config).encode()
    command = [PROGRAM, "plan", "-", "--memory", memory, *map(str, flags)]
    return subprocess.run(command, input=text, capture_output=True)


def plan(config, *flags, **options):
    done = run(config, "--json", *flags, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_bytes_equal_the_cache_that_transformers_allocates(model_type, tmp_path):
    model = tiny(model_type).to(torch.bfloat16)
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(tmp_path)
    planned = plan(
        (tmp_path / "config.json").read_bytes(), "--indexer-dtype", "bfloat16", "--length", 40
    )

    def allocated(count):
        with torch.no_grad():
            layers = model(tokens(count), use_cache=True).cache.layers
        per_token = [
            *map(token_parts, layers),
            *(getattr(layer, "compressed_states", {}) for layer in layers),
        ]
        return [
            sum(tensor.nbytes for parts in of_layers for tensor in parts.values())
            for of_layers in (per_token, map(state_parts, layers))
        ]

    assert allocated(10) == [10 * planned["bytes_per_token"], planned["state_bytes_per_sequence"]]
    # Once a window is full, its layer caches `window - 1` tokens.
    kept = sum(group["bytes_per_token"] * (group["window"] or 41) for group in planned["groups"])
    assert allocated(40)[0] == kept - planned["bytes_per_token"]
    assert kv.model_groups(model.config) == kv.model_groups(tmp_path)


def test_llama():
    planned = plan(LLAMA_3_8B, "--length", 8192)
    assert planned["bytes_per_token"] == 128 * 1024
    assert (planned["available_tokens"], planned["sequences"]) == (327_680, 40)
    assert planned["active_weights"] == pytest.approx(6.98e9, rel=0.01)
    assert plan(LLAMA_3_8B, "--length", 8192, "--dtype", "fp8")["sequences"] == 80
    assert plan(LLAMA_3_8B, "--length", 8192, "--pp", 2)["sequences"] == 80
    # Ranks beyond the model's 8 KV heads hold replicas, unless they split the tokens.
    for flags, sequences in (
        (["--tp", 8], 320),
        (["--tp", 16], 320),
        (["--tp", 16, "--dcp", 2], 640),
    ):
        assert plan(LLAMA_3_8B, "--length", 8192, *flags)["sequences"] == sequences
    measured = plan(LLAMA_3_8B, "--length", 8192, "--prefill-rate", 10_000, "--tp", 2)
    assert measured["break_even_bytes_per_second"] == pytest.approx(10_000 * 64 * 1024)


def test_deepseek():
    assert plan(DEEPSEEK_V3, "--tp", 8)["bytes_per_token_per_rank"] == 61 * 576 * 2
    assert plan(DEEPSEEK_V3)["active_weights"] == pytest.approx(35.6e9, rel=0.01)
    sparse = plan({**DEEPSEEK_V3, "index_head_dim": 128, "index_topk": 2048})
    assert sparse["bytes_per_token"] == 61 * (576 * 2 + 132)
    assert len(sparse["pools"]) == 1


def test_a_longcat_layer_counts_as_two_attention_layers():
    config = {**DEEPSEEK_V3, "model_type": "longcat_flash", "num_layers": 28}
    del config["num_hidden_layers"]
    assert plan(config)["bytes_per_token"] == 56 * 576 * 2


def test_a_nested_config_that_leaves_out_its_defaults():
    planned = plan(GEMMA_3_4B, "--length", 32768)
    groups = [(group["window"], len(group["layers"])) for group in planned["groups"]]
    assert (groups, planned["bytes_per_token"]) == ([(1024, 29), (0, 5)], 34 * 4096)
    one_sequence = (29 * 65 + 5 * 2048) * 16 * 4096
    assert planned["sequences"] == 40 * 2**30 // one_sequence
    assert sum(pool["bytes"] for pool in planned["pools"]) <= 40 * 2**30


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({"model_type": "qwen2", "sliding_window": 4096}, "ffff"),
        ({"model_type": "mistral"}, "ssss"),
        ({"model_type": "mistral", "sliding_window": None}, "ffff"),
        ({"model_type": "gemma2"}, "sfsf"),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 3}, "ssfs"),
        (
            {
                "model_type": "qwen3_next",
                "linear_key_head_dim": 8,
                "linear_value_head_dim": 8,
                "linear_num_key_heads": 1,
                "linear_num_value_heads": 1,
                "linear_conv_kernel_dim": 4,
            },
            "rrrf",
        ),
        (
            {"hybrid_override_pattern": "M-*M", "ssm_state_size": 8, "conv_kernel": 4, "expand": 2},
            "r-fr",
        ),
        ({"num_kv_shared_layers": 1}, "fff-"),
    ],
)
def test_layer_types_are_read_for_each_family(fields, kinds):
    groups = kv.model_groups({**LLAMA_3_8B, "num_hidden_layers": 4, **fields})
    found = {layer: group.attention.name[0].lower() for group in groups for layer in group.layers}
    assert "".join(found.get(layer, "-") for layer in range(4)) == kinds


def shapes(config, **options):
    groups = kv.model_groups(config, **options)
    return [(group.name, list(group.layers), list(group.page_shape)) for group in groups]


def small(model_type, **fields):
    return {
        "model_type": model_type,
        "hidden_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        **fields,
    }


GEMMA_4 = {
    "head_dim": 8,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "hidden_size_per_layer_input": 0,
}
FEW_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}


@pytest.mark.parametrize(
    "published",
    [
        small("gemma4_text", **GEMMA_4, attention_k_eq_v=True),
        small("gemma4_text", **GEMMA_4, attention_k_eq_v=False, num_kv_shared_layers=2),
        small("jetmoe", kv_channels=12, **{**FEW_EXPERTS, "num_attention_heads": 2}),
        small("gpt_bigcode", num_key_value_heads=None),
        small("olmo3", sliding_window=24),
        small("falcon_mamba", state_size=4, conv_kernel=4, expand=2),
        small("minimax", layer_types=["linear_attention", "full_attention"] * 2, **FEW_EXPERTS),
    ],
    ids=lambda published: published["model_type"],
)
def test_published_and_resaved_configs_both_match_the_real_cache(published):
    sizes = {"vocab_size": 200, "intermediate_size": 128, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(**published, **sizes)
    groups = kv.model_groups({**published, **sizes})
    assert groups == kv.model_groups(config)
    with torch.no_grad():
        output = transformers.AutoModelForCausalLM.from_config(config)(tokens(16), use_cache=True)
    cache = output.get("past_key_values") or output["cache_params"]

    def values_in(held):
        if isinstance(held, torch.Tensor):
            return held.numel() if held.dim() > 1 else 0
        if isinstance(held, dict):
            held = list(held.values())
        return sum(map(values_in, held)) if isinstance(held, list) else 0

    planned = sum(math.prod(group.page_shape) * len(group.layers) for group in groups)
    assert planned == values_in([vars(cache), *map(vars, cache.layers)])


@pytest.mark.parametrize(
    ("fields", "page"),
    [
        (
            {"model_type": "chatglm", "multi_query_attention": True, "multi_query_group_num": 2},
            [2, 2, 16, 8],
        ),
        (
            {"model_type": "chatglm", "multi_query_attention": False, "multi_query_group_num": 2},
            [2, 8, 16, 8],
        ),
        ({"model_type": "dbrx", "attn_config": {"kv_n_heads": 4, "clip_qkv": 8}}, [2, 4, 16, 8]),
        ({"model_type": "step3_text", "num_attention_groups": 1, "head_dim": 32}, [2, 1, 16, 32]),
        ({"model_type": "mine", "architectures": ["GemmaForCausalLM"]}, [2, 16, 16, 256]),
    ],
)
def test_kv_heads_are_read_for_each_family(fields, page):
    config = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8, **fields}
    assert shapes(config) == [("kv", [0], page)]


def test_block_configs_give_each_layer_its_heads_or_no_attention():
    attention = [
        {"n_heads_in_group": 4, "no_op": False, "window_length": None},
        {"n_heads_in_group": None, "no_op": True},
        {"n_heads_in_group": 8},
        {"n_heads_in_group": None, "replace_with_linear": True},
    ]
    blocks = [{"attention": one, "ffn": {"ffn_mult": 2.5}} for one in attention]
    config = small("nemotron-nas", num_key_value_heads=None, block_configs=blocks)
    assert shapes(config) == [("kv", [0], [2, 2, 16, 8]), ("kv", [2], [2, 1, 16, 8])]
    attention[0]["window_length"] = 32
    with pytest.raises(InvalidArgument, match="window_length may shape the cache"):
        shapes(config)


def test_keys_and_values_of_different_widths():
    config = small(
        "mimo_v2_flash",
        head_dim=192,
        v_head_dim=128,
        swa_num_key_value_heads=8,
        sliding_window_size=128,
        attention_chunk_size=128,
        hybrid_layer_pattern=[0, 1, 1, 0],
    )
    assert shapes(config) == [("kv", [0, 3], [2, 16, 320]), ("kv-128", [1, 2], [8, 16, 320])]
    assert plan(config)["bytes_per_token"] == (2 * 2 + 2 * 8) * 320 * 2


def test_minimax_m3_keeps_one_index_key_in_its_sparse_layers():
    sparse = {"sparse_attention_freq": [0, 1, 1, 1], "sparse_index_dim": 64}
    config = small("minimax_m3", sparse_attention_config={**sparse, "sparse_num_index_heads": 4})
    assert plan(config)["bytes_per_token"] == 4 * 2 * 2 * 128 * 2 + 3 * 64 * 2
    on_a_rank = plan(config, "--tp", 2, "--dtype", "fp8")["bytes_per_token_per_rank"]
    assert on_a_rank == 4 * 2 * 128 + 3 * 64 * 2


COMPRESSED = {
    "num_key_value_heads": 1,
    "head_dim": 512,
    "index_head_dim": 128,
    "sliding_window": 128,
}


def test_deepseek_v4_keeps_a_window_and_compressed_latents():
    config = small("deepseek_v4", **COMPRESSED, compress_ratios=[0, 4, 128, 4, 0])
    assert shapes(config) == [
        ("latent-128", [0, 1, 2, 3], [16, 584]),
        ("latent/4", [1, 3], [64, 584]),
        ("indexer/4", [1, 3], [64, 132]),
        ("compressor/4", [1, 3], [8, 2048 + 512]),
        ("latent/128", [2], [2, 584]),
        ("compressor/128", [2], [128, 1024]),
    ]
    assert shapes(transformers.AutoConfig.for_model(**config)) == shapes(config)
    assert plan(config, "--dtype", "fp8") == plan(config)
    plain = plan(config, "--dtype", "bfloat16", "--tp", 8)
    assert plain["bytes_per_token_per_rank"] == 4 * 1024 + 2 * (1024 + 132) // 4 + 1024 // 128


def test_deepseek_v41_keeps_compressed_latents_in_its_source_layers():
    sources = {"kv_source_layer_ids": [1], "index_source_layer_ids": [1, 3]}
    config = small("deepseek_v41_text", **COMPRESSED, compress_ratios=[0, 2, 2, 2], **sources)
    assert shapes(config)[1:] == [("latent/2", [1], [128, 584]), ("indexer/2", [1], [128, 132])]


def test_a_downsampling_indexer_keeps_one_key_for_several_tokens():
    config = {**DEEPSEEK_V3, "model_type": "glm5_next_text", "index_kpool": 4}
    config["layer_types"] = ["indexed_attention"] * 61
    assert plan(config)["bytes_per_token"] == 61 * (576 * 2 + 132 // 4)


FP8_SCHEME = {"dynamic": False, "num_bits": 8, "type": "float"}


@pytest.mark.parametrize(
    ("quantization", "row_bytes"),
    [
        ({"quant_method": "fp8"}, 256),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": None}, 256),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": FP8_SCHEME}, 128),
        ({"quant_method": "modelopt", "quantization": {"kv_cache_quant_algo": "FP8"}}, 128),
        ({"quant_method": "modelopt", "kv_cache_quant_algo": "NVFP4"}, 64 + 8),
    ],
)
def test_a_checkpoint_may_quantize_its_kv(quantization, row_bytes):
    config = {"text_config": LLAMA_3_8B, "quantization_config": quantization}
    assert plan(config)["bytes_per_token"] == 32 * 2 * 8 * row_bytes
    assert plan(config, "--dtype", "bfloat16")["bytes_per_token"] == 32 * 2 * 8 * 256


def test_the_quantization_may_be_in_a_file_beside_the_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B))
    (tmp_path / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"kv_cache_quant_algo": "FP8"}})
    )
    printed = subprocess.check_output([PROGRAM, "plan", tmp_path, "--memory", "1GiB", "--json"])
    assert json.loads(printed)["bytes_per_token"] == 64 * 1024
    assert kv.model_groups(tmp_path)[0].dtype == "float8_e4m3fn"


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (DEEPSEEK_V3, [15, 15, 16, 15]),
        (LLAMA_3_8B, [11, 11, 10]),
        (LLAMA_3_8B, [6, 6, 7, 7, 6]),
        ({**DEEPSEEK_V3, "model_type": "longcat_flash", "num_layers": 3}, [4, 2]),
    ],
)
def test_stages_get_the_layers_that_vllm_gives_them(config, sizes):
    groups = kv.model_groups(config, pipeline_parallel=len(sizes))
    assert [(group.stage, len(group.layers)) for group in groups] == list(enumerate(sizes))


def test_fields_that_cannot_affect_the_cache_are_ignored():
    harmless = {
        "attention_dropout": 0.1,
        "layer_norm_epsilon": 1e-5,
        "moe_layer_freq": [0] + [1] * 31,
        "kv_reuse_distance": None,
        "use_cla": False,
        "trained_by": "me",
    }
    assert plan({**LLAMA_3_8B, **harmless}) == plan(LLAMA_3_8B)


def test_the_table_reports_when_memory_limits_the_length():
    text = run(LLAMA_3_8B, memory="1GiB").stdout.decode()
    assert "longest sequence  8192 tokens; 131072 would need more memory" in text
    assert "sequences         1 of 8192 tokens" in text
    assert "loading beats recomputing above" in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_may_have_a_bom_crlf_and_infinity(encoding):
    config = {
        **LLAMA_3_8B,
        "limit": [0, float("inf")],
        "name": 'NaN " Infinity é',
        "hidden_size": 4096.0,
    }
    text = "\r\n" + json.dumps(config, indent=2, ensure_ascii=False).replace("\n", "\r\n\r\n")
    assert plan(text.encode(encoding)) == plan(LLAMA_3_8B)


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (b"", [], "not valid JSON"),
        (b'{\n"a": 1,,}', [], "line 2"),
        (b"[" * 100_000 + b"]" * 100_000, [], "not a JSON object"),
        ({}, [], "has no num_hidden_layers"),
        ({**DEEPSEEK_V3, "hidden_size": float("nan")}, [], "hidden_size is 0"),
        ({**DEEPSEEK_V3, "intermediate_size": "n/a"}, [], "intermediate_size is"),
        ({**DEEPSEEK_V3, "q_lora_rank": 1e308}, [], "q_lora_rank is"),
        ({**LLAMA_3_8B, "num_hidden_layers": 10**9}, [], "1000000000 layers"),
        ({**LLAMA_3_8B, "num_attention_heads": -1}, [], "num_attention_heads is -1"),
        ({**LLAMA_3_8B, "hidden_size": "\x1b[2J"}, [], "hidden_size is"),
        ({**LLAMA_3_8B, "layer_types": ["full_attention"]}, [], "32 layers and 1 layer_types"),
        ({**LLAMA_3_8B, "layer_types": ["novel"] * 32}, [], "type 'novel'"),
        ({**LLAMA_3_8B, "layer_types": ["sliding_attention"] * 32}, [], "no sliding_window"),
        ({**LLAMA_3_8B, "mamba_d_state": 16}, [], "no layer_types"),
        ({**LLAMA_3_8B, "index_head_dim": 128}, [], "indexer without MLA"),
        ({**LLAMA_3_8B, "indexer_head_dim": 128}, [], "indexer without MLA"),
        ({**LLAMA_3_8B, "is_encoder_decoder": True}, [], "has an encoder"),
        ({**LLAMA_3_8B, "model_type": "novel"}, [], "model_type is 'novel'"),
        ({**LLAMA_3_8B, "kv_reuse_distance": 2}, [], "kv_reuse_distance may shape"),
        ({**LLAMA_3_8B, "attention_chunk_size": 64}, [], "attention_chunk_size may shape"),
        ({**LLAMA_3_8B, "novel": [0, 1] * 16}, [], "novel may shape"),
        ({**LLAMA_3_8B, "per_layer_config": {"3": {"skip": ["attention"]}}}, [], "skip may"),
        ({**LLAMA_3_8B, "v_head_dim": 64}, [], "v_head_dim is 64"),
        ({**LLAMA_3_8B, "is_causal": False}, [], "is_causal"),
        ({**LLAMA_3_8B, "layer_types": ["mamba"] * 32}, [], "size of their state"),
        ({**LLAMA_3_8B, "quantization_config": {"kv_cache_scheme": "INT3"}}, [], "kv_cache_scheme"),
        ({**DEEPSEEK_V3, "kv_lora_rank": None}, [], "no kv_lora_rank"),
        (small("qwen3", num_hidden_layers=None), [], "no num_hidden_layers"),
        (small("cwm", sliding_window=8), [], "no layer_types"),
        (small("mamba2"), [], "no state_size"),
        ({"model_type": "gpt2"}, [], "no n_layer"),
        (small("deepseek_v4", **COMPRESSED, compress_ratios=[4] * 3), [], "entry for each layer"),
        (small("deepseek_v4", **COMPRESSED, compress_ratios=[8] * 4), [], "give 0, 4 or 128"),
        (LLAMA_3_8B, ["--dtype", "fp8_ds_mla"], "no known form"),
        (LLAMA_3_8B, ["--windows", "512,4096"], "no layer_types"),
        (LLAMA_3_8B, ["--tp", 3], "8 KV heads do not divide among 3"),
        (LLAMA_3_8B, ["--tp", 8, "--dcp", 2], "cannot split its tokens"),
        (LLAMA_3_8B, ["--dtype", "fp3"], "unknown dtype"),
        (LLAMA_3_8B, ["--length", -1], "--length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(config, flags, cause):
    done = run(config, *flags)
    assert (done.returncode, done.stdout) == (2, b"")
    assert cause in done.stderr.decode()
    assert b"\x1b" not in done.stderr
