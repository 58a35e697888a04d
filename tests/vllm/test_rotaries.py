"""Tests RoPE detection on models as vLLM loads them, against Transformers' frequencies.

For Llama and GPT-NeoX, vLLM runs Transformers' code. For the others it runs its own.
"""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model

import tiffin
from tiffin.vllm._internals.rotaries import detect_rotaries
from tiny_models import tiny

LONG = 131072
EXTENDED = {"factor": 8.0, "original_max_position_embeddings": LONG // 8}
FACTORS = {"short_factor": [1.0] * 16, "long_factor": [2.0] * 16}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}


@pytest.fixture
def examine(tmp_path):
    """Returns the Transformers model, and the RoPE detected for each layer of vLLM's model."""

    def examined(model_type, dtype="float32", change=lambda model: None, **settings):
        sizes = {"hidden_size": 128, "head_dim": 32, "max_position_embeddings": LONG}
        reference = tiny(model_type, **{**sizes, **settings})
        reference.save_pretrained(tmp_path)
        config = EngineArgs(
            model=str(tmp_path),
            skip_tokenizer_init=True,
            dtype=dtype,
            enforce_eager=True,
            compilation_config={"custom_ops": ["none"]},
        ).create_engine_config()
        with set_current_vllm_config(config):
            parallel_state.init_distributed_environment(
                1, 0, f"file://{tmp_path}/rendezvous", 0, "gloo"
            )
            parallel_state.initialize_model_parallel()
            model = get_model(vllm_config=config)
        change(model)
        layers = config.compilation_config.static_forward_context
        found = detect_rotaries(model, layers, config.model_config, torch.device("cpu"))
        assert not any("forward" in vars(layer) for layer in layers.values())
        return reference, list(found.values())

    yield examined
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


def assert_rotary_equals(rotary, frequencies, start=0, interleaved=False):
    """Allows a hundredth of a radian at the longest offset, plus float32 rounding."""
    found = torch.tensor(rotary.frequencies, dtype=torch.float64)
    torch.testing.assert_close(found, frequencies.double(), rtol=3e-7, atol=0.01 / LONG)
    assert (rotary.start, rotary.interleaved) == (start, interleaved)


@pytest.mark.parametrize(
    ("dtype", "scaling"),
    [
        ("float16", {"rope_type": "default"}),
        ("float32", {"rope_type": "linear", "factor": 3.0}),
        ("bfloat16", {"rope_type": "yarn", **EXTENDED}),
        (
            "bfloat16",
            {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **EXTENDED},
        ),
    ],
)
def test_scaled_frequencies(examine, dtype, scaling):
    reference, rotaries = examine("qwen3", dtype, rope_parameters={"rope_theta": 5e5, **scaling})
    assert len(rotaries) == 2
    for rotary in rotaries:
        assert_rotary_equals(rotary, reference.model.rotary_emb.inv_freq)


@pytest.mark.every_version
def test_each_layer_has_its_own_base(examine):
    reference, (local, distant) = examine("gemma3_text", num_hidden_layers=2, **ALTERNATING)
    assert_rotary_equals(local, reference.model.rotary_emb.sliding_attention_inv_freq)
    assert_rotary_equals(distant, reference.model.rotary_emb.full_attention_inv_freq)


def test_a_layer_that_never_calls_its_rotary_module(examine):
    reference, (local, distant) = examine("cohere2", **ALTERNATING)
    assert_rotary_equals(local, reference.model.rotary_emb.inv_freq, interleaved=True)
    assert distant is None


def test_a_partial_rotary_in_transformers_own_code(examine):
    reference, rotaries = examine("gpt_neox")
    assert len(rotaries[1].frequencies) == 4
    assert_rotary_equals(rotaries[1], reference.gpt_neox.rotary_emb.inv_freq)


def test_the_rotary_part_of_a_latent(examine):
    reference, rotaries = examine("deepseek_v3", head_dim=4)
    assert_rotary_equals(rotaries[1], reference.model.rotary_emb.inv_freq, 16, interleaved=True)


@pytest.mark.parametrize(
    ("model_type", "scaling"),
    [
        ("qwen3", {"rope_type": "dynamic", "factor": 2.0}),
        ("llama", {"rope_type": "longrope", **EXTENDED, **FACTORS}),
    ],
)
def test_a_length_dependent_scaling_is_refused(examine, model_type, scaling):
    with pytest.raises(tiffin.InvalidArgument, match="depends on the sequence's length"):
        examine(model_type, rope_parameters={"rope_theta": 1e4, **scaling})


def test_an_adapters_kernels_do_not_run(examine):
    def adapt(model):
        # Calling it would raise.
        block, wrapper = model.model.layers[0].self_attn, torch.nn.Module()
        wrapper.base_layer, block.qkv_proj = block.qkv_proj, wrapper

    reference, rotaries = examine("qwen3", change=adapt)
    assert_rotary_equals(rotaries[0], reference.model.rotary_emb.inv_freq)


def test_keys_that_are_scaled_after_rope_are_refused(examine):
    def weigh(model):
        model.model.layers[1].self_attn.attn.register_forward_pre_hook(
            lambda _, given: (given[0], given[1] * torch.linspace(1, 2, 64), given[2])
        )

    with pytest.raises(tiffin.InvalidArgument, match=r"no rotation gives .*layers\.1"):
        examine("qwen3", change=weigh)
