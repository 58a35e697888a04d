"""What keeps requests and engines apart, and what does not."""

import shutil

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from tiny_models import tiny

PROMPT = range(1, 134)


def test_a_salt(make_rig):
    rig = make_rig()
    hits = [
        rig.serve(PROMPT, meaning=salt or "", cache_salt=salt) for salt in ("x", "y", None, "x")
    ]
    assert hits == [0, 0, 0, 128]


def test_a_request_that_has_no_keys_is_served_without_the_store(make_rig):
    rig = make_rig()
    assert [rig.serve([-1, *PROMPT]) for _ in range(2)] == [0, 0]


def test_an_image(make_rig):
    rig = make_rig()
    make_keys = rig.side._lookups._maker.keys_of

    def keys(image, offset=40):
        feature = MultiModalFeatureSpec(None, "image", image, PlaceholderRange(offset, 20))
        request = rig.request(PROMPT, mm_features=[feature])
        return make_keys(request).prompt(request).keys()

    for other in (keys("dog"), keys("cat", 41)):
        assert [ours == theirs for ours, theirs in zip(keys("cat"), other, strict=True)] == [
            True
        ] * 2 + [False] * 6
    assert keys("cat") == keys("cat")


def test_prompt_embeddings(make_rig):
    rig, rows = make_rig(), torch.randn(100, 64).bfloat16()
    changed = rows.clone()
    changed[70, 3] += 1
    assert [rig.serve(None, prompt_embeds=given) for given in (rows, rows.clone(), changed)] == [
        0,
        96,
        64,
    ]
    assert rig.serve([0] * 100) == 0


def test_an_adapter_is_known_by_its_files(make_rig, folder):
    def adapter(number, name, weights=None, **options):
        if weights is not None:
            (folder / name).mkdir(exist_ok=True)
            (folder / name / "adapter_model.safetensors").write_text(weights)
        return LoRARequest("same name", number, str(folder / name), **options)

    rig = make_rig()
    assert rig.serve(PROMPT) == 0
    assert rig.serve(PROMPT, meaning="x", lora_request=adapter(1, "first", "x")) == 0
    assert rig.serve(PROMPT, meaning="x", lora_request=adapter(2, "copy", "x")) == 128
    assert rig.serve(PROMPT, meaning="y", lora_request=adapter(3, "other", "y")) == 0
    # vLLM may still have the old weights of this id, until it is told to load them again.
    assert rig.serve(PROMPT, meaning="x or y", lora_request=adapter(1, "first", "y")) == 0
    assert (
        rig.serve(PROMPT, meaning="y", lora_request=adapter(1, "first", load_inplace=True)) == 128
    )
    assert [
        rig.serve(PROMPT, meaning="?", lora_request=adapter(4, "absent")) for _ in range(2)
    ] == [0, 0]


def test_a_model_is_known_by_its_files_and_settings(make_rig, llama, folder):
    make_rig().serve(PROMPT)
    copy = str(shutil.copytree(llama[1], folder / "copy"))
    assert make_rig(model=copy).serve(PROMPT) == 128
    assert make_rig(model=copy, hf_overrides={"rms_norm_eps": 0.1}).serve(PROMPT) == 0
    assert make_rig(settings={"namespace": "other"}).serve(PROMPT) == 0
    tiny("llama", seed=1, hidden_size=64, head_dim=32).save_pretrained(copy)
    assert make_rig(model=copy).serve(PROMPT) == 0
    assert [make_rig(load_format="dummy").serve(PROMPT) for _ in range(2)] == [0, 0]
    named = {"load_format": "dummy", "settings": {"revision": "seed 1"}}
    assert [make_rig(**named).serve(PROMPT) for _ in range(2)] == [0, 128]


@pytest.mark.every_version
def test_a_draft_models_lookahead(make_rig):
    rig = make_rig(lookahead=1)
    assert [rig.serve(PROMPT), rig.serve(PROMPT)] == [0, 128]
    assert rig.serve([*PROMPT[:64], 0, 0]) == 48
    assert rig.serve([0, *PROMPT[1:]]) == 0


@pytest.mark.parametrize(("series", "shared"), [("", 0), ("run 1", 128)])
def test_nothing_from_before_a_weight_update_hits(make_rig, store, series, shared):
    rigs = [
        make_rig(settings={"update_series": series}, enable_prefix_caching=True) for _ in range(2)
    ]
    rigs[0].serve(PROMPT)
    for rig in rigs:
        assert rig.scheduler.reset_prefix_cache(reset_connector=True)
        rig.weights = "updated"
    assert store.stats()["objects"] == 0
    assert [rig.serve(PROMPT) for rig in rigs] == [0, shared]
    # An engine that starts from the files still has the old weights.
    assert make_rig(settings={"update_series": series}).serve(PROMPT) == 0


@pytest.mark.parametrize("pool_too", [True, False])
def test_what_an_engine_did_not_drop_in_a_reset_is_not_saved(make_rig, store, pool_too):
    rig = make_rig(enable_prefix_caching=True)
    served = rig.add(PROMPT, 60)
    rig.run(until=lambda: served.computed > 140 and store.stats()["objects"] == 8)
    if pool_too:
        assert not rig.scheduler.reset_prefix_cache(reset_connector=True)
    else:
        assert rig.scheduler.reset_connector_cache()
    rig.run()
    assert (rig.serve(PROMPT), store.stats()["objects"]) == (128, 0)
    assert rig.scheduler.reset_prefix_cache()
    assert (rig.serve(PROMPT), store.stats()["objects"]) == (0, 8)
