"""Tests that keys follow every change to a model, and that unidentifiable ones bypass the store."""

import contextlib
import functools
import inspect
import threading
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers
from torch.testing._internal.two_tensor import TwoTensor
from transformers import dynamic_module_utils
from transformers.models.llama import configuration_llama, modeling_llama

import tiffin
from processes import run_python
from tiffin import _checksums
from tiffin.errors import InvalidArgument
from tiffin.hf import CachedModel, UnsupportedModel, _weights
from tiny_models import check, check_bypass, lora, tiny, tokens

PROMPT = tokens(40)


def check_new_key(cached):
    assert [check(cached, PROMPT, max_new_tokens=2) for _ in range(2)] == [0, 32]


def served(model, store, **options):
    cached = CachedModel(model, store, **options)
    check_new_key(cached)
    return cached


def mlp(model):
    return model.model.layers[0].mlp


class Scaled(torch.nn.Module):
    offset = 0.0

    def __init__(self, inner, factor):
        super().__init__()
        self.inner, self.settings = inner, {"factor": factor}
        self.register_buffer("gate", torch.ones(32), persistent=False)
        self.bias = torch.zeros(32)

    def forward(self, hidden):
        scaled = self.inner(hidden) * self.settings["factor"] * self.gate
        return scaled + self.bias + self.offset + SHIFT


SHIFT = 0.0


def with_own_layer(layer=Scaled, argument=2.0):
    model = tiny()
    model.model.layers[0].mlp = layer(mlp(model), argument)
    return model.eval()


def test_each_change_to_values_or_attributes_gives_a_new_key(store, monkeypatch):
    model = with_own_layer()
    cached, layer = served(model, store), model.model.layers[0]
    embeddings, keys = model.model.embed_tokens.weight.data, layer.self_attn.k_proj.weight.data
    for change in (
        lambda: embeddings[PROMPT[0, 3], 5].add_(1),
        lambda: keys.numpy()[1].__imul__(-1),
        lambda: keys[:2].copy_(keys[:2].flip(0)),
        lambda: layer.mlp.gate.data[7].add_(1),
        lambda: layer.mlp.bias.data[7].add_(1),
        lambda: layer.mlp.settings.update(factor=3.0),
        lambda: monkeypatch.setattr(Scaled, "offset", 1.0),
        lambda: monkeypatch.setitem(globals(), "SHIFT", 1.0),
        lambda: monkeypatch.setattr(Scaled, "forward", lambda self, hidden: hidden),
        lambda: setattr(layer.self_attn, "scaling", 0.1),
        lambda: setattr(layer.input_layernorm, "variance_epsilon", 0.5),
        lambda: setattr(model.model.rotary_emb, "attention_scaling", 1.5),
        lambda: setattr(layer, "mlp", layer.mlp.inner),
        lambda: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
        lambda: setattr(layer.mlp, "act_fn", torch.nn.Sigmoid()),
        lambda: setattr(model.model, "layers", model.model.layers[::-1]),
        lambda: setattr(model.config, "attention_dropout", 0.5),
    ):
        change()
        check_new_key(cached)


def test_a_write_to_an_inference_tensor_gives_a_new_key(store):
    with torch.inference_mode():
        cached = served(tiny(), store)
        cached.model.model.embed_tokens.weight[PROMPT[0, 3], 5] += 1
        check_new_key(cached)


def test_kv_is_not_stored_if_a_weight_changes_during_the_call(store, caplog):
    cached = CachedModel(tiny(), store)

    def write(_, scores):
        mlp(cached.model).up_proj.weight.data[3, 3] += 1
        return scores

    cached.generate(PROMPT, max_new_tokens=20, logits_processor=[write])
    assert store.stats()["objects"] == 0
    assert "changed during a call" in caplog.text


def test_frozen_weights_are_not_read_again_and_other_changes_still_count(store, monkeypatch):
    served(tiny(), store)
    cached = CachedModel(tiny(), store, frozen_weights=True)
    with monkeypatch.context() as patches:
        patches.delattr(_weights, "pieces")
        patches.delattr(_weights, "checksums")
        assert check(cached, PROMPT) == 32
    cached.model.load_state_dict(tiny(seed=1).state_dict())
    check_new_key(cached)
    mlp(cached.model).register_forward_hook(lambda *call: call[-1] + 3)
    check(cached, PROMPT)
    assert "forward hook" in cached.last.bypassed
    with pytest.raises(InvalidArgument, match="give True or False"):
        CachedModel(tiny(), store, frozen_weights="no")


@pytest.mark.parametrize("use_matmul", [False, True])
@pytest.mark.parametrize("size", [3, 4096, (1 << 17) + 4, (1 << 17) + 5])
def test_the_checksum_for_gpus_sees_any_bit_and_any_order(size, use_matmul):
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, (size + 1,), dtype=torch.uint8, generator=generator)[1:]
    variants = [data, data.flip(0), data.roll(size // 2)]
    for places in ([0], [size - 1], [size // 2], slice(7, None, 8), slice(1, None, 2)):
        variants.append(data.clone())
        variants[-1][places] ^= 0x80
    distinct = {variant.numpy().tobytes() for variant in variants}
    sums = [int(_checksums.device_sum(variant, use_matmul)) for variant in variants]
    assert len(set(sums)) == len(distinct)
    assert int(_checksums.device_sum(data.clone(), use_matmul)) == sums[0]


def test_a_tensor_with_gaps_is_read_whole_in_bounded_pieces(monkeypatch):
    monkeypatch.setattr(_checksums, "_PIECE_BYTES", 16)
    whole = torch.arange(600, dtype=torch.int16).view(1, 20, 30)
    for tensor in (whole, whole[:, ::3, 1:], whole[0, 0, 5], whole[:, :0]):
        pieces = list(_checksums.pieces(tensor))
        assert max(map(len, pieces)) <= 16
        assert torch.equal(torch.cat(pieces).view(torch.int16), tensor.flatten())
    assert next(_checksums.pieces(whole.mT)).data_ptr() == whole.data_ptr()


def add_three(*call):
    return call[-1] + 3


def global_hook(model):
    def hook(module, _, output):
        return output + 3 if module is mlp(model) else None

    return torch.nn.modules.module.register_module_forward_hook(hook)


def doubled(function):
    @torch.no_grad()
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return 2 * function(*arguments, **keywords)

    return wrapper


def patch_to_double(owner, name):
    return mock.patch.object(owner, name, doubled(getattr(owner, name)))


def patch_cache(_):
    update = transformers.DynamicLayer.update
    return mock.patch.object(
        transformers.DynamicLayer, "update", lambda *call, **more: update(*call, **more)
    )


class DoubledSilu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return 2 * result if func is torch.nn.functional.silu else result


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda model: mlp(model).register_forward_hook(add_three), "layers.0.mlp has a forward"),
        (lambda model: mlp(model).register_forward_pre_hook(lambda _, x: x[0] * 2), "forward hook"),
        (global_hook, "every module has a forward hook"),
        (lambda model: patch_to_double(mlp(model), "forward"), "mlp has a patched forward"),
        (lambda model: patch_to_double(type(mlp(model)), "forward"), "LlamaMLP.forward is patched"),
        (lambda model: patch_to_double(type(mlp(model)), "__call__"), "is patched"),
        (lambda _: patch_to_double(modeling_llama, "rotate_half"), "rotate_half is patched"),
        (lambda _: patch_to_double(torch.nn.functional, "silu"), "silu is patched"),
        (lambda _: patch_to_double(torch.nn.functional, "scaled_dot_product_attention"), "patched"),
        (patch_cache, "DynamicLayer.update is patched"),
        (lambda _: DoubledSilu(), "DoubledSilu intercepts"),
    ],
)
def test_hooks_and_patches_bypass_the_store_unless_a_salt_names_them(store, caplog, alter, reason):
    cached = served(tiny(), store)
    salted = served(cached.model, store, salt="tenant")
    with alter(cached.model):
        for _ in range(2):
            check_bypass(cached, store, PROMPT, reason)
        assert caplog.text.count("generating without the store") == 1
        with pytest.raises(UnsupportedModel, match=reason):
            cached.add_document(PROMPT[0])
        check_new_key(salted)
    assert [check(cached, PROMPT), check(salted, PROMPT)] == [32, 32]


def test_under_a_salt_a_hook_may_collect_and_its_numbers_still_count(store):
    model, seen, direction = tiny(), [], torch.ones(32)
    state = {"strength": 1.0}

    def steer(_, __, output):
        seen.append(output)
        state["last"] = output
        return output + state["strength"] * direction

    mlp(model).register_forward_hook(steer)
    check_bypass(CachedModel(model, store), store, PROMPT, "forward hook")
    cached = served(model, store, salt="steered")
    direction[3] = 5
    check_new_key(cached)
    state["strength"] = 2.0
    check_new_key(cached)


def test_installed_code_in_the_place_of_other_installed_code_gives_a_new_key(store):
    cached = served(tiny(), store)
    for owner, name, replacement in (
        (torch.nn.functional, "silu", torch.nn.functional.gelu),
        (modeling_llama.LlamaMLP, "forward", torch.nn.Identity.forward),
        (modeling_llama, "rotate_half", torch.neg),
    ):
        with mock.patch.object(owner, name, replacement):
            check_new_key(cached)


def test_an_attention_function_is_identified_by_its_code(store):
    sdpa, model = transformers.AttentionInterface()["sdpa"], tiny()
    cached = CachedModel(model, store)
    for factor in (2, 3):

        def attention(module, query, *arguments, factor=factor, **keywords):
            return sdpa(module, query * factor, *arguments, **keywords)

        with mock.patch.dict(transformers.AttentionInterface._global_mapping, sdpa=attention):
            check_new_key(cached)


def test_the_libraries_own_hooks_keep_the_key(store):
    cached = served(tiny(), store)
    model = cached.model
    model(PROMPT, output_hidden_states=True)
    model.enable_input_require_grads()
    model.generate(PROMPT, max_new_tokens=1, cache_implementation="static")
    mlp(model).forward = mlp(model).forward
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    assert check(cached, PROMPT) == 32
    assert check(CachedModel(torch.compile(model, backend="eager"), store), PROMPT) == 32


def test_an_accelerate_hook_of_ones_own_bypasses_the_store(store):
    class Add(accelerate.hooks.ModelHook):
        post_forward = add_three

    cached = served(tiny(), store)
    accelerate.hooks.add_hook_to_module(mlp(cached.model), Add())
    check_bypass(cached, store, PROMPT, "mlp has a Add")


def test_offloaded_weights_are_read_where_they_are(store, tmp_path):
    served(tiny(), store)
    assert check(CachedModel(accelerate.disk_offload(tiny(), tmp_path, "cpu"), store), PROMPT) == 32
    weights = tiny().state_dict()
    cached = CachedModel(accelerate.cpu_offload(tiny(), "cpu", state_dict=weights), store)
    assert check(cached, PROMPT) == 32
    weights["model.embed_tokens.weight"][PROMPT[0, 3], 5] += 1
    check_new_key(cached)


def test_the_parts_of_a_quantised_weight_count(store):
    class Quantised(torch.nn.Module):
        def __init__(self, inner, _):
            super().__init__()
            self.inner = inner
            self.packed = torch.nn.Parameter(TwoTensor(torch.ones(32), torch.ones(32)))
            self.weight = torch.nn.Parameter(torch.ones(32, dtype=torch.int8), requires_grad=False)
            self.weight.scales = torch.ones(32)

        def forward(self, hidden):
            return self.inner(hidden) * self.packed.b * self.weight * self.weight.scales

    cached = served(with_own_layer(Quantised), store)
    for part in (mlp(cached.model).packed.b, mlp(cached.model).weight.scales):
        part.data[3] += 1
        check_new_key(cached)


def test_an_object_whose_state_cannot_be_read_bypasses_the_store(store):
    cached = served(tiny(), store)
    mlp(cached.model).state = threading.local()
    check_bypass(cached, store, PROMPT, "mlp refers to a _local")


def test_weights_that_can_no_longer_be_read_bypass_the_store(store):
    cached = served(tiny(), store)
    cached.model.spare = torch.nn.Linear(1, 1, device="meta")
    check_bypass(cached, store, PROMPT, "spare.bias has no values")


def remote_llama(folder, source):
    """Transformers' Llama, loaded as a checkpoint's remote code."""
    model = tiny()
    model.config.auto_map = {
        "AutoConfig": "settings.LlamaConfig",
        "AutoModelForCausalLM": "layers.LlamaForCausalLM",
    }
    model.save_pretrained(folder)
    for name, text in (("layers", source), ("settings", inspect.getsource(configuration_llama))):
        text = text.replace("from ...", "from transformers.")
        (folder / f"{name}.py").write_text(text.replace(".configuration_llama", ".settings"))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


def test_remote_code_is_identified_by_its_bytecode_and_not_by_its_name(
    store, tmp_path, monkeypatch
):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    source = inspect.getsource(modeling_llama)
    other = source.replace("torch.cat((-x2, x1)", "torch.cat((x2, -x1)")
    assert other != source
    served(remote_llama(tmp_path / "one", source), store)
    served(remote_llama(tmp_path / "two", other), store)
    same = remote_llama(tmp_path / "three", f"\n\n{source}")
    assert check(CachedModel(same, store), PROMPT) == 32


def test_kv_is_not_stored_under_tokens_that_a_subclass_returns_in_place_of_the_prompt(store):
    class AnswerOnly(transformers.LlamaForCausalLM):
        def generate(self, input_ids, **settings):
            return super().generate(input_ids, **settings)[:, input_ids.shape[1] :]

    cached = CachedModel(AnswerOnly(tiny().config).eval(), store)
    assert cached.generate(PROMPT, max_new_tokens=20).shape == (1, 20)
    assert (cached.last.bypassed, store.stats()["objects"]) == (None, 0)


def test_a_layer_in_training_mode_is_served_only_without_dropout(store):
    cached = served(lora(tiny(), lora_dropout=0.5), store)
    attention = cached.model.get_base_model().model.layers[1].self_attn
    attention.o_proj.train()
    check_new_key(cached)
    attention.k_proj.train()
    check_bypass(cached, store, PROMPT, "training mode")


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(torch.float32)


def test_global_settings_have_keys_of_their_own(store):
    cached = served(tiny(), store)
    math = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    for setting in (torch.autocast("cpu"), math, default_dtype(torch.float64)):
        with setting:
            for expected in (0, 32):
                cached.generate(PROMPT, max_new_tokens=1)
                assert cached.last.reused_tokens == expected
    with torch.device("cpu"), torch.inference_mode():
        assert check(cached, PROMPT) == 32


def test_scaling_and_merging_an_adapter_give_new_keys(store):
    cached = served(lora(tiny(), use_dora=True), store)
    with peft.helpers.rescale_adapter_scale(cached.model, 0.5):
        check_new_key(cached)
    assert check(cached, PROMPT) == 32
    cached.model.merge_adapter()
    check_new_key(cached)


def test_a_key_is_the_same_in_another_process(node):
    script = """
        from tiny_models import lora, tiny, tokens
        for model in (tiny("gemma3_text"), lora(tiny())):
            cached = tiffin.hf.CachedModel(model, tiffin.connect(sys.argv[1]))
            cached.generate(tokens(40), max_new_tokens=1)
    """
    run_python(script, node.address, PYTHONHASHSEED="7")
    with tiffin.connect(node.address) as store:
        for model in (tiny("gemma3_text"), lora(tiny())):
            assert check(CachedModel(model, store), PROMPT) == 32
