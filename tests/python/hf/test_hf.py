"""Tests that `CachedModel` gives the same output as the bare model, on tiny models."""

import copy

import peft
import pytest
import torch
import transformers

import tiffin
from gpu_kit.models import cache_of
from tiffin.hf import CachedModel, UnsupportedModel, _blocks
from tiny_models import (
    ARCHITECTURES,
    RECURRENT,
    WINDOWED,
    check,
    check_bypass,
    spread_over_devices,
    tiny,
    tokens,
)

IS_OLD_TRANSFORMERS = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 25)


def test_invalidating_a_prefix_namespace_removes_its_prefixes(store):
    cached, prompt = CachedModel(tiny("llama"), store), tokens(40)

    def reused(**where):
        cached.generate(prompt, max_new_tokens=1, **where)
        return cached.last.reused_tokens

    assert [reused(prefix_namespace="a"), reused(prefix_namespace="a")] == [0, 32]
    assert store.namespace("a").invalidate() > 0
    assert store.stats()["objects"] == 0
    assert [reused(), reused(prefix_namespace="a")] == [0, 0]


@pytest.mark.parametrize(
    "model_type", sorted(ARCHITECTURES.keys() - RECURRENT.keys() - {"deepseek_v32"})
)
def test_a_stored_prefix_changes_no_output(store, model_type):
    cached = CachedModel(tiny(model_type), store)
    prompt = tokens(70)
    assert check(cached, prompt) == 0
    assert check(cached, prompt) == 64
    assert check(cached, torch.cat([prompt[:, :40], tokens(9, seed=1)], dim=1)) == 32
    assert check(cached, prompt[:, :48]) == 47  # The last token is always computed.
    assert check(cached, prompt[:, :5]) == 0


@pytest.mark.parametrize("model_type", RECURRENT)
def test_recurrent_state_is_reused_where_it_was_stored(store, model_type):
    if IS_OLD_TRANSFORMERS and model_type in ("mamba", "mamba2"):
        with pytest.raises(UnsupportedModel, match="upgrade"):
            CachedModel(tiny(model_type), store)
        return
    cached = CachedModel(tiny(model_type), store, snapshot_tokens=48)
    prompt = tokens(90)
    assert check(cached, prompt) == 0
    assert check(cached, prompt) == 80
    # These two models resume only token by token, so their prefill is not interrupted.
    at_interval = 0 if model_type in ("jamba", "mamba") else 48
    assert check(cached, torch.cat([prompt[:, :70], tokens(9, seed=1)], dim=1)) == at_interval
    assert check(cached, torch.cat([prompt, tokens(20, seed=1)], dim=1)) == 80
    assert check(cached, prompt[:, :80]) == 64  # The last token is always computed.
    assert check(cached, prompt[:, :40]) == 0
    assert check(cached, prompt[:, :5]) == 0


def test_a_padded_batch_bypasses_a_recurrent_model(store):
    cached = CachedModel(tiny("jamba"), store)
    batch = tokens(40, rows=2)
    batch[1, :16] = 0
    check(cached, batch)
    assert "recurrent state" in cached.last.bypassed


@pytest.mark.parametrize("model_type", WINDOWED)
def test_only_the_last_window_is_loaded(store, model_type):
    cached = CachedModel(tiny(model_type), store)
    check(cached, tokens(325))
    assert check(cached, tokens(325)) == 320
    windows = cache_of(cached.generate(tokens(325), max_new_tokens=2, return_dict_in_generate=True))
    assert {layer.keys.shape[2] for layer in windows.layers} <= {23, 326}
    # Keys and values, twice: 3 blocks of the windows, and 20 of any full layers.
    assert store.stats()["hits"] == 4 * (3 if model_type == "mistral" else 3 + 20)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_next"])
def test_the_next_turn_reuses_the_answer(store, model_type):
    cached = CachedModel(tiny(model_type), store)
    first_turn = cached.generate(input_ids=tokens(20), max_new_tokens=45, suppress_tokens=[0])
    assert cached.last.stored_tokens == 64
    assert check(cached, torch.cat([first_turn, tokens(7, seed=1)], dim=1)) == 64


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_loaded_kv_is_bit_identical(store, dtype):
    cached = CachedModel(tiny().to(dtype), store)
    settings = {"max_new_tokens": 1, "return_dict_in_generate": True}
    saved = cache_of(cached.generate(tokens(70), **settings))
    loaded = cache_of(cached.generate(tokens(70), **settings))
    assert cached.last.reused_tokens == 64
    for before, after in zip(saved.layers, loaded.layers, strict=True):
        assert torch.equal(before.keys[:, :, :64], after.keys[:, :, :64])
        assert torch.equal(before.values[:, :, :64], after.values[:, :, :64])


def test_the_cache_keeps_the_memory_that_was_loaded_into(store, monkeypatch):
    cached, loaded_into, allocate = CachedModel(tiny(), store), [], _blocks._allocate

    def record(*arguments):
        tensors, offset = allocate(*arguments)
        loaded_into.extend(tensors)
        return tensors, offset

    cached.generate(tokens(40), max_new_tokens=1)
    cached.add_document(tokens(20, seed=1)[0])
    monkeypatch.setattr(_blocks, "_allocate", record)
    for mode in ("fast", "exact"):
        loaded_into.clear()
        prompt = torch.cat([tokens(40), tokens(20, seed=1), tokens(5)], dim=1)
        output = cached.generate(prompt, mode, max_new_tokens=1, return_dict_in_generate=True)
        assert cached.last.reused_tokens == (52 if mode == "fast" else 32)
        used = [part for layer in cache_of(output).layers for part in (layer.keys, layer.values)]
        assert {each.data_ptr() for each in used} == {each.data_ptr() for each in loaded_into}


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "bamba"])
def test_layers_on_several_devices(store, monkeypatch, model_type):
    spread_over_devices(monkeypatch)
    cached, batch = CachedModel(tiny(model_type), store), tokens(70, rows=2)
    assert [check(cached, batch) for _ in range(2)] == [0, 128]
    assert {group.stage for group in cached._versions.current()._layout.groups} == {0, 1}


def test_a_gpu_that_the_store_cannot_reach_is_named_and_served_through_the_cpu(caplog, monkeypatch):
    def no_back_end(*_):
        raise tiffin.Unavailable("the CUDA module is missing")

    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    monkeypatch.setattr(tiffin.kv, "Pages", no_back_end)
    assert _blocks.transfer_device(torch.device("cuda:1")) == torch.device("cpu")
    assert "cuda:1 is copied through the CPU: the CUDA module is missing" in caplog.text


def test_matmul_precision_that_is_set_for_one_back_end_has_its_own_kv(store):
    cached, matmul = CachedModel(tiny(), store), torch.backends.cuda.matmul
    check(cached, tokens(40))
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert [check(cached, tokens(40)) for _ in range(2)] == [0, 32]
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "num_return_sequences": 3, "max_new_tokens": 30},
        {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 30},
        {"generation_config": transformers.GenerationConfig(num_beams=2), "max_new_tokens": 30},
        {"repetition_penalty": 1.5},
        {"prefill_chunk_size": 7},
    ],
)
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "bamba"])
def test_decoding_strategies(store, model_type, settings):
    cached = CachedModel(tiny(model_type), store)
    prompts = tokens(40, rows=2)
    assert check(cached, prompts, **settings) == 0
    if IS_OLD_TRANSFORMERS and "prefill_chunk_size" in settings:
        assert "prefill_chunk_size" in cached.last.bypassed
        return
    assert check(cached, prompts, **settings) == 2 * 32
    # The stored KV of the answers must be correct too.
    torch.manual_seed(0)
    for sequence in cached.model.generate(prompts, **{"max_new_tokens": 6, **settings}):
        assert check(cached, sequence[None], attention_mask=torch.ones_like(sequence)[None]) >= 32


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "mistral"])
@pytest.mark.parametrize("explicit_mask", [True, False])
def test_left_padded_rows_share_kv_with_unpadded_prompts(store, model_type, explicit_mask):
    cached = CachedModel(tiny(model_type), store)
    batch = tokens(70, rows=2)
    batch[1, :21] = 0
    settings = {"attention_mask": (batch != 0).long()} if explicit_mask else {}
    assert check(cached, batch, **settings) == 0
    assert check(cached, batch[1:, 21:]) == 48
    assert check(cached, batch, **settings) == 64 + (64 - 21)


def test_models_share_kv_exactly_when_their_weights_and_config_are_equal(store, tmp_path):
    model, prompt = tiny(), tokens(40)
    check(CachedModel(model, store), prompt)
    model.save_pretrained(tmp_path / "copy")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy")
    assert check(CachedModel(reloaded, store), prompt) == 32

    fine_tune = copy.deepcopy(model)
    fine_tune.model.layers[0].mlp.up_proj.weight.data[17, 3] += 1e-3
    assert check(CachedModel(fine_tune, store), prompt) == 0
    assert check(CachedModel(tiny(rms_norm_eps=0.1), store), prompt) == 0
    assert check(CachedModel(model, store, salt="tenant"), prompt) == 0


def change_one_weight(model):
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight[3, 5] += 1


@pytest.mark.parametrize(
    "change",
    [
        change_one_weight,
        lambda model: model.load_state_dict(tiny(seed=1).state_dict()),
        lambda model: model.model.layers[0].self_attn.v_proj.weight.data.mul_(2),
        lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
        lambda model: model.double(),
        lambda model: model.set_attn_implementation("eager"),
    ],
)
def test_a_model_that_changes_after_it_was_wrapped_misses(store, change):
    cached = CachedModel(tiny(), store)
    check(cached, tokens(40))
    change(cached.model)
    assert [check(cached, tokens(40)) for _ in range(2)] == [0, 32]


def test_each_state_of_a_lora_adapter_has_its_own_kv(store):
    lora = peft.LoraConfig(
        target_modules=["k_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(tiny(), lora, "first")
    model.add_adapter("second", lora)
    cached = CachedModel(model.eval(), store)
    for expected in (0, 32):
        for adapter in ("first", "second"):
            model.set_adapter(adapter)
            assert check(cached, tokens(40)) == expected
        with model.disable_adapter():
            assert check(cached, tokens(40)) == expected


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_cache": False}, "use_cache"),
        ({"position_ids": torch.arange(40)[None] * 2}, "position_ids"),
        ({"attention_mask": (torch.arange(40) != 5)[None].long()}, "gaps"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup"),
    ],
)
def test_calls_whose_kv_the_tokens_do_not_decide_bypass_the_store(store, settings, reason):
    cached = CachedModel(tiny(), store)
    check(cached, tokens(40))
    check_bypass(cached, store, tokens(40), reason, **settings)


def test_a_length_dependent_rotary_is_cached_only_below_its_limit(store):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    cached = CachedModel(tiny(rope_parameters=rope, max_position_embeddings=64), store)
    prompt = tokens(100)
    assert check(cached, prompt[:, :40]) == 0
    cached.generate(prompt, max_new_tokens=2)
    assert "rotary scaling" in cached.last.bypassed
    assert check(cached, prompt[:, :40]) == 32


def test_a_window_without_a_mask_is_cached_only_within_it(store):
    cached = CachedModel(tiny("moshi", sliding_window=48, head_dim=8, ffn_dim=64), store)
    assert [check(cached, tokens(40)) for _ in range(2)] == [0, 32]
    assert [check(cached, tokens(90)) for _ in range(2)] == [0, 0]
    assert "beyond a window" in cached.last.bypassed


def t5():
    config = transformers.T5Config(vocab_size=50, d_model=8, d_ff=8, d_kv=4, num_layers=1)
    return transformers.T5ForConditionalGeneration(config)


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    return peft.get_peft_model(tiny(), config)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (t5, "T5ForConditionalGeneration"),
        (lambda: tiny("deepseek_v32"), "DeepseekV32ForCausalLM"),
        (lambda: tiny("recurrent_gemma", num_hidden_layers=3), "RecurrentGemmaForCausalLM"),
        (lambda: tiny("bert", is_decoder=False), "BertLMHeadModel"),
        (lambda: tiny(is_causal=False), "LlamaForCausalLM"),
        (lambda: tiny().model, "LlamaModel"),
        (lambda: tiny().to("meta"), "LlamaForCausalLM"),
        (prompt_tuned, "LlamaForCausalLM"),
        (lambda: torch.nn.Linear(1, 1), "Linear"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_by_name(store, make, name):
    with pytest.raises(UnsupportedModel, match=f"cannot serve {name}: "):
        CachedModel(make(), store)


def test_a_failing_store_costs_only_the_reuse(node):
    store = tiffin.connect(node.address, timeout=0.5)
    cached = CachedModel(tiny(), store)
    node.pause()
    check(cached, tokens(40))
    assert isinstance(cached.last.error, tiffin.Timeout)
    node.kill()
    check(cached, tokens(40))
    assert isinstance(cached.last.error, tiffin.Unavailable)
    node.start()
    assert [check(cached, tokens(40)) for _ in range(2)] == [0, 32]


def test_a_store_smaller_than_the_prompt_keeps_its_start():
    with tiffin.open(memory="20KiB") as store:
        cached = CachedModel(tiny(), store)
        assert [check(cached, tokens(200)) for _ in range(3)] == [0, 80, 80]
