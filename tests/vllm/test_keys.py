"""Tests which differences between requests or engines change the keys, and which do not."""

import dataclasses
import shutil
from types import SimpleNamespace

import pytest
import torch
from vllm import config as configs
from vllm import envs
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange

from harness import Harness
from stored import kv_objects
from tiffin.vllm._internals import settings

PROMPT = range(1, 134)


def test_different_salts_share_no_blocks(make_harness):
    harness = make_harness()
    hits = [
        harness.serve(PROMPT, identity=salt or "", cache_salt=salt)
        for salt in ("x", "y", None, "x")
    ]
    assert hits == [0, 0, 0, 128]


def test_a_request_that_has_no_keys_is_served_without_the_store(make_harness):
    harness = make_harness()
    assert [harness.serve([-1, *PROMPT]) for _ in range(2)] == [0, 0]


def image(identifier, pixels=0.0, offset=40):
    data = MultiModalKwargsItem({"pixel_values": SimpleNamespace(data=[torch.tensor([pixels])])})
    return MultiModalFeatureSpec(
        data, "image", identifier, PlaceholderRange(offset, 20), identifier
    )


class WithEncoder(Harness):
    """vLLM schedules no encoder for a text model, so the media are hidden from its scheduler."""

    def request(self, *arguments, **fields):
        request = super().request(*arguments, **fields)
        request.__class__ = type("Request", (type(request),), {"has_encoder_inputs": False})
        return request


def test_keys_cover_an_images_content_and_position(make_harness):
    def hit(item, harness=None):
        return (harness or make_harness(kind=WithEncoder)).serve(PROMPT, mm_features=[item])

    harness = make_harness(kind=WithEncoder)
    assert [hit(image("content:cat"), harness) for _ in range(2)] == [0, 128]
    assert [hit(image("content:dog"), harness), hit(image("content:cat", offset=41), harness)] == [
        32,
        32,
    ]
    # With processor arguments, vLLM derives such an identifier from a client's uuid.
    assert [hit(image("content:cat", 1.0), harness) for _ in range(2)] == [32, 32]
    assert [hit(image("content:cat", 1.0)) for _ in range(2)] == [32, 128]


@pytest.mark.parametrize(("lookahead", "hit"), [(0, 48), (1, 32)])
def test_nothing_is_stored_after_media_with_a_clients_uuid(make_harness, store, lookahead, hit):
    harness = make_harness(kind=WithEncoder, lookahead=lookahead)
    media = [image("content:cat", offset=3), image("uuid:img-0", offset=48), image("c", offset=90)]
    assert [harness.serve(PROMPT, 40, mm_features=media) for _ in range(2)] == [0, hit]
    assert kv_objects(store) == 2 * hit // 16


def test_kv_built_on_a_stale_encoder_output_is_not_saved(make_harness):
    harness, media = make_harness(kind=WithEncoder), [image("content:cat")]
    harness.serve(PROMPT, mm_features=media)
    harness.model_executor.collective_rpc("reload_weights", args=(1,))
    assert [harness.serve(PROMPT, mm_features=media) for _ in range(2)] == [0, 0]
    harness.model_executor.collective_rpc("reset_encoder_cache")
    assert [harness.serve(PROMPT, mm_features=media) for _ in range(2)] == [0, 128]


def test_a_prefix_that_attends_to_all_of_itself_has_no_keys(make_harness):
    harness = make_harness()
    request = harness.request(PROMPT)
    assert harness.scheduler_connector._lookups._key_builder.keys_of(request, {}, "") is not None
    request.sampling_params.extra_args["prefix_lm_len"] = 50
    assert harness.scheduler_connector._lookups._key_builder.keys_of(request, {}, "") is None


def test_keys_cover_prompt_embeddings(make_harness):
    harness, rows = make_harness(), torch.randn(100, 64).bfloat16()
    changed = rows.clone()
    changed[70, 3] += 1
    assert [
        harness.serve(None, prompt_embeds=given) for given in (rows, rows.clone(), changed)
    ] == [0, 96, 64]
    assert harness.serve([0] * 100) == 0


@pytest.mark.every_version
def test_engines_that_differ_in_harmless_settings_share(make_harness, llama, folder, monkeypatch):
    make_harness(enable_lora=True).serve(PROMPT)
    for name in ("VLLM_PORT", "VLLM_NIXL_SIDE_CHANNEL_PORT", "VLLM_API_KEY", "VLLM_SERVICE_PORT"):
        monkeypatch.setenv(name, "4321")
    other = make_harness(
        model=str(shutil.copytree(llama[1], folder / "copy")),
        blocks=99,
        role="kv_consumer",
        served_model_name="other",
        seed=5,
        gpu_memory_utilization=0.3,
        max_num_seqs=3,
        max_num_batched_tokens=640,
        enable_prefix_caching=True,
        scheduling_policy="priority",
        master_port=4321,
        data_parallel_rpc_port=4322,
        enable_logging_iteration_details=True,
        kv_events_config=configs.KVEventsConfig(publisher="null"),
        enable_lora=True,
        max_loras=3,
        max_lora_rank=32,
    )
    assert other.serve(PROMPT) == 128


def test_any_other_setting_or_variable_keeps_engines_apart(make_harness, monkeypatch):
    different = [
        {},
        {"settings": {"namespace": "other"}},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"code_revision": "other"},
        {"enable_lora": True},
        {"enable_lora": True, "lora_target_modules": ["o_proj"]},
        {"enable_lora": True, "lora_dtype": "float16"},
    ]
    assert [make_harness(**options).serve(PROMPT) for options in different] == [0] * len(different)
    monkeypatch.setitem(envs.environment_variables, "VLLM_OF_A_LATER_VERSION", lambda: None)
    for name in ("VLLM_USE_DEEP_GEMM_E8M0", "VLLM_OF_A_LATER_VERSION", "NVIDIA_TF32_OVERRIDE"):
        monkeypatch.setenv(name, "1")
        assert make_harness().serve(PROMPT) == 0


def test_media_settings_and_unknown_settings_change_the_digest(make_harness):
    config = make_harness().config
    digests = {repr(settings.describe_settings(config))}
    config.model_config.multimodal_config = media = configs.MultiModalConfig()
    later = dataclasses.make_dataclass("CacheConfig", ["of_a_later_version"])
    changes = [
        (media, "video_pruning_rate", 0.5),
        (media, "video_pruning_method", "other"),
        (media, "mm_encoder_attn_dtype", "fp8"),
        (config.model_config, "model_class_overrides", {"LlamaForCausalLM": "other:Model"}),
        (config, "cache_config", later(1)),
        (config, "cache_config", later(2)),
    ]
    for owner, name, value in changes:
        setattr(owner, name, value)
        digests.add(repr(settings.describe_settings(config)))
    assert len(digests) == len(changes) + 1


def test_every_harmless_setting_exists():
    for kind, names in settings._HARMLESS.items():
        assert names <= {field.name for field in dataclasses.fields(getattr(configs, kind))}


@pytest.mark.every_version
def test_keys_cover_a_draft_models_lookahead(make_harness):
    harness = make_harness(lookahead=1)
    assert [harness.serve(PROMPT), harness.serve(PROMPT)] == [0, 128]
    assert harness.serve([*PROMPT[:64], 0, 0]) == 48
    assert harness.serve([0, *PROMPT[1:]]) == 0
