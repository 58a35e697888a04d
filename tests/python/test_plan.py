"""`tiffin plan`, against what Transformers really allocates and against published models."""

import json
import subprocess

import pytest
import torch

from processes import PROGRAM
from tiffin import kv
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
# As published: it leaves the heads and the pattern of windows to Transformers' defaults.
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
    # Past a window, a layer keeps all but the next token of it.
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
    # Beyond its 8 KV heads, further ranks only hold copies, unless they split the tokens.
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


def test_a_longcat_layer_attends_twice():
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
def test_each_familys_way_to_name_its_layers(fields, kinds):
    groups = kv.model_groups({**LLAMA_3_8B, "num_hidden_layers": 4, **fields})
    found = {layer: group.attention.name[0].lower() for group in groups for layer in group.layers}
    assert "".join(found.get(layer, "-") for layer in range(4)) == kinds


def test_the_table_says_when_memory_limits_the_length():
    text = run(LLAMA_3_8B, memory="1GiB").stdout.decode()
    assert "longest sequence  8192 tokens; 131072 would need more memory" in text
    assert "sequences         1 of 8192 tokens" in text
    assert "loading beats recomputing above" in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_it_is_really_saved(encoding):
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
