"""Tests the `generate` arguments, adapters and default settings that affect a token's KV."""

import peft
import pytest
import torch

from tiffin.hf import CachedModel, UnsupportedModel
from tiny_models import check, check_bypass, lora, multimodal, tiny, tokens

INVOCATION = torch.tensor([[5, 6, 7]])


def twice(cached, prompt, **settings):
    return [check(cached, prompt, **settings) for _ in range(2)]


def joined(*parts):
    return torch.cat(parts, dim=1)


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
def test_an_activated_lora_shares_only_the_tokens_before_its_last_invocation(store, model_type):
    model = lora(tiny(model_type), alora_invocation_tokens=INVOCATION[0].tolist())
    cached, first = CachedModel(model, store), joined(tokens(40), INVOCATION, tokens(30, seed=1))
    assert twice(cached, first) == [0, 32]
    # The first invocation no longer applies, so the tokens after it have the base model's KV.
    second = joined(first, INVOCATION, tokens(20, seed=2))
    assert twice(cached, second) == [32, 64]
    assert check(cached, first) == (40 if model_type == "llama" else 32)
    with pytest.raises(UnsupportedModel):
        cached.add_document(tokens(20)[0])


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
def test_each_row_has_the_kv_of_the_adapter_that_it_names(store, model_type):
    model = lora(tiny(model_type))
    model.add_adapter("other", model.peft_config["default"])
    cached, batch = CachedModel(model.eval(), store), tokens(40).repeat(2, 1)
    assert check(cached, batch) == 0
    assert twice(cached, batch, adapter_names=["other", "__base__"]) == [0, 64]
    assert check(cached, batch, adapter_names=["__base__", "other"], num_beams=2) == 64
    assert check(cached, batch[:1], adapter_names=["default"]) == 0


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(init_ia3_weights=False, task_type="CAUSAL_LM"),
        peft.VeraConfig(r=4, init_weights=False, task_type="CAUSAL_LM"),
        peft.LoHaConfig(target_modules=["k_proj"], init_weights=False, task_type="CAUSAL_LM"),
    ],
)
def test_adapters_that_change_each_token_by_itself_are_served(store, config):
    cached = CachedModel(peft.get_peft_model(tiny(), config).eval(), store)
    assert twice(cached, tokens(40)) == [0, 32]


def test_an_adapter_that_averages_over_the_tokens_bypasses_the_store(store):
    config = peft.LilyConfig(target_modules=["k_proj"], task_type="CAUSAL_LM")
    cached = CachedModel(peft.get_peft_model(tiny(), config).eval(), store)
    check_bypass(cached, store, tokens(40), "LILY adapters")


class QuantisedInput(torch.nn.Module):
    """Rounds its input to 8 bits, with one scale for each token or one for all."""

    def __init__(self, inner, axes):
        super().__init__()
        self.inner, self.axes = inner, axes

    def forward(self, hidden):
        scale = hidden.abs().amax(self.axes, keepdim=True) / 127
        return self.inner((hidden / scale).round() * scale)


def test_activations_may_be_quantised_by_token_but_not_by_tensor(store):
    model = tiny(dtype=torch.bfloat16)
    attention = model.model.layers[0].self_attn
    attention.k_proj = QuantisedInput(attention.k_proj, (0, 1, 2))
    cached = CachedModel(model.eval(), store)
    check_bypass(cached, store, tokens(40), "depends on the tokens after it")
    attention.k_proj.axes = (2,)
    for _ in range(2):
        cached.generate(tokens(40), max_new_tokens=1)
    assert cached.last.reused_tokens == 32


def test_a_salt_does_not_cover_a_hook_that_steers_the_last_token_of_each_pass(store):
    def steer(_, __, output):
        output[:, -1] += 3

    cached = CachedModel(tiny(), store, salt="steered")
    cached.model.model.layers[0].mlp.register_forward_hook(steer)
    check_bypass(cached, store, tokens(40), "computed together")


def test_experts_with_a_capacity_bypass_the_store(store):
    cached = CachedModel(tiny("mixtral"), store)
    cached.model.model.layers[0].mlp.gate.capacity_factor = 1.25
    check_bypass(cached, store, tokens(40), "limits the tokens for each expert")


@pytest.mark.parametrize("model_type", ["phi3", "llama"])
def test_longrope_has_one_kv_for_short_prompts_and_one_for_long(store, model_type):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": 48,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
        "factor": 4.0,
    }
    lengths = {"original_max_position_embeddings": 48, "max_position_embeddings": 192}
    cached = CachedModel(tiny(model_type, rope_parameters=rope, **lengths), store)
    prompt = tokens(100)
    # The answer grows past the limit.
    assert twice(cached, prompt[:, :40], max_new_tokens=30) == [0, 32]
    assert cached.last.stored_tokens == 48
    assert twice(cached, prompt) == [0, 96]
    assert check(cached, prompt[:, :60], num_beams=2) == 48
    assert check(cached, prompt[:, :48]) == 32
    check_bypass(cached, store, prompt[:, :49], "rotary scaling")


@pytest.mark.parametrize(
    ("model_type", "shipped"),
    [
        ("gemma2", {"cache_implementation": "hybrid"}),
        ("gemma3_text", {"cache_implementation": "hybrid", "do_sample": True, "top_k": 64}),
        ("llama4_text", {"cache_implementation": "hybrid_chunked"}),
        ("mistral", {"cache_implementation": "sliding_window"}),
        ("llama", {"cache_implementation": "static"}),
        ("llama", {"cache_implementation": "dynamic"}),
        ("llama", {"use_cache": False}),
        ("llama", {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "max_length": 4096}),
        ("llama", {"do_sample": True, "penalty_alpha": 0.6, "top_k": 4}),
        ("qwen3", {"do_sample": True, "repetition_penalty": 1.05, "chat_format": "chatml"}),
        ("gpt_oss", {"do_sample": True, "eos_token_id": [3, 0, 4], "suppress_tokens": [9]}),
    ],
)
def test_the_settings_that_a_model_comes_with_are_served(store, model_type, shipped):
    model = tiny(model_type)
    for name, value in shipped.items():
        setattr(model.generation_config, name, value)
    cached = CachedModel(model, store)
    assert twice(cached, tokens(40)) == [0, 32]
    assert check(cached, tokens(40), generation_config=model.generation_config) == 32


def test_hidden_states_that_are_not_returned_do_not_make_a_call_bypass(store):
    cached = CachedModel(tiny(), store)
    cached.model.generation_config.output_hidden_states = True
    outputs = [cached.generate(tokens(40), max_new_tokens=3) for _ in range(2)]
    assert torch.equal(*outputs)
    assert cached.last.reused_tokens == 32


def test_a_large_max_length_does_not_make_a_short_call_bypass(store):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny(rope_parameters=rope, max_position_embeddings=64)
    model.generation_config.max_length = 80
    assert twice(CachedModel(model, store), tokens(40), max_new_tokens=None) == [0, 32]


def test_positions_and_token_types_are_served_only_where_they_are_the_usual_ones(store):
    cached, prompt = CachedModel(tiny("gpt2"), store), tokens(40)
    assert twice(cached, prompt, position_ids=torch.arange(40)[None]) == [0, 32]
    assert twice(cached, prompt, token_type_ids=torch.zeros_like(prompt)) == [0, 32]
    check_bypass(cached, store, prompt, "token_type_ids", token_type_ids=prompt % 2)
    check_bypass(cached, store, prompt, "'static'", cache_implementation="static")


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"])
def test_text_prompts_to_a_multimodal_model_are_served(store, model_type):
    model, prompt = multimodal(model_type), tokens(40, rows=2)
    cached = CachedModel(model, store)
    name = "token_type_ids" if model_type == "gemma3" else "mm_token_type_ids"
    from_processor = {name: torch.zeros_like(prompt), "attention_mask": torch.ones_like(prompt)}
    assert twice(cached, prompt, **from_processor) == [0, 64]
    assert check(cached, prompt, num_beams=2) == 64
    if model_type != "qwen3_5":
        padded = joined(torch.zeros(1, 5, dtype=torch.long), prompt[:1, :35])
        assert check(cached, torch.cat([padded, prompt[1:]])) == 27 + 32
    if model_type != "gemma3":
        expected = model.generate(prompt, max_new_tokens=6)
        model.model.rope_deltas = torch.tensor([[-9]])  # The state that an image prompt leaves.
        assert torch.equal(cached.generate(prompt, max_new_tokens=6), expected)
        assert cached.last.reused_tokens == 64
    check_bypass(cached, store, prompt, name, **{name: (prompt < 50).long()})


def test_token_types_that_make_the_prompt_bidirectional_bypass_the_store(store):
    cached, prompt = CachedModel(multimodal("paligemma"), store), tokens(40)
    check_bypass(cached, store, prompt, "later ones", token_type_ids=torch.zeros_like(prompt))
