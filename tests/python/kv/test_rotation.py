"""Compares keys loaded at a new position with the keys that the model computes there."""

import pickle

import pytest
import torch

import tiffin
from tiffin import kv
from tiffin.hf._layers import keep_all_tokens
from tiffin.hf._probe import cache_argument, empty_cache, probe
from tiffin.hf._rotary import find_rotaries
from tiny_models import tiny, tokens

WIDE = {"head_dim": 64, "num_hidden_layers": 1}


def scaled(rope_type, **parameters):
    rope = {"rope_type": rope_type, "rope_theta": 500_000.0, "factor": 8.0, **parameters}
    return {**WIDE, "rope_parameters": rope}


ORIGINAL = {"original_max_position_embeddings": 16_384}
BASES = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
VARIANTS = {
    "neox": ("llama", WIDE),
    "interleaved": ("cohere", {**WIDE, "hidden_size": 256}),
    "partial": ("gpt_neox", {"hidden_size": 320}),
    "partial and interleaved": ("glm", WIDE),
    "mla": ("deepseek_v3", {"qk_rope_head_dim": 32}),
    "mla, interleaved": ("deepseek_v2", {"qk_rope_head_dim": 32}),
    "local base": ("gemma3_text", {"head_dim": 32, "rope_parameters": BASES}),
    "global base": (
        "gemma3_text",
        {
            "head_dim": 32,
            "rope_parameters": BASES,
            "num_hidden_layers": 2,
            "layer_types": ["full_attention", "sliding_attention"],
        },
    ),
    "linear": ("llama", scaled("linear")),
    "llama 3": ("llama", scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "yarn": ("llama", scaled("yarn", **ORIGINAL)),
}


def first_layer(model, ids, position):
    cache = empty_cache(model)
    keep_all_tokens(cache)
    with torch.no_grad():
        positions = position + torch.arange(ids.shape[1])[None]
        model(ids, position_ids=positions, **{cache_argument(model): cache})
    return {"keys": cache.layers[0].keys, "values": cache.layers[0].values}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_rotated_keys_match_those_that_the_model_computes(store, variant, dtype):
    model_type, settings = VARIANTS[variant]
    model = tiny(model_type, max_position_embeddings=1 << 17, dtype=dtype, **settings)
    assert model.dtype == dtype
    rotaries, ids, cache = find_rotaries(model, probe(model)), tokens(70), kv.Cache(store)

    def pages(parts):
        return kv.DocumentPages("m", [kv.TokenTensor(t, rotaries[0, p]) for p, t in parts.items()])

    stored = first_layer(model, torch.cat([tokens(5, seed=1), ids], dim=1), 0)
    document = kv.Document(ids[0], preamble=tokens(5, seed=1)[0])
    assert cache.save_document(document, pages(stored), [[0]])
    for position in (5, 0, 6, 1000, 65_537, (1 << 17) - 70):
        expected = first_layer(model, ids, position)
        loaded = {part: torch.empty_like(tensor) for part, tensor in expected.items()}
        assert cache.load_documents([(document, 0, position)], pages(loaded), [[0]]) == [True]
        for part, tensor in loaded.items():
            # Allow for the model's rounding of a cosine, two products and a sum, at both positions.
            rounding = 4 * torch.finfo(dtype).eps * expected[part].abs().amax(-1, keepdim=True)
            assert ((tensor - expected[part]).abs() <= rounding).all(), (position, part)
            if position == 5:
                assert torch.equal(tensor, stored[part][:, :, 5:])


def test_each_layer_gets_its_own_rotation():
    gemma = tiny("gemma3_text", rope_parameters=BASES)
    rotaries = find_rotaries(gemma, probe(gemma))
    assert [rotaries[layer, "keys"].frequencies[0] for layer in range(7)] == [1] * 5 + [1 / 8, 1]
    assert not any(rotaries[layer, "values"] for layer in range(7))
    smol = tiny("smollm3", num_hidden_layers=4)
    rotaries = find_rotaries(smol, probe(smol))
    assert [rotaries[layer, "keys"] is None for layer in range(4)] == [False, False, False, True]


PAGES = torch.zeros(2, 1, 4, 8)


@pytest.mark.parametrize(
    ("tensor", "rotary", "message"),
    [
        (PAGES, kv.Rotary([1.0] * 5), "does not fit a head of 8"),
        (PAGES, kv.Rotary([1.0] * 2, start=5), "does not fit a head of 8"),
        (PAGES, kv.Rotary([1.0] * 3, size=5), "give an even size"),
        (PAGES, kv.Rotary([]), "give an even size"),
        (PAGES, kv.Rotary([float("nan")]), "not a number"),
        (PAGES.to(torch.uint8), kv.Rotary([1.0]), "cannot be rotated"),
        (PAGES[0], None, r"not \[pages, heads, tokens, width\]"),
        (PAGES.mT, None, "not contiguous"),
    ],
)
def test_invalid_document_pages_are_rejected(tensor, rotary, message):
    with pytest.raises(tiffin.InvalidArgument, match=message):
        kv.DocumentPages("m", [kv.TokenTensor(tensor, rotary)])


def test_document_keys_cover_everything_that_affects_the_kv():
    def pages_format(model="m", part="", tensor=PAGES, rotary=None):
        return kv.DocumentPages(model, [kv.TokenTensor(tensor, rotary)], part).format

    formats = [
        pages_format(),
        pages_format(model="n"),
        pages_format(part="1"),
        pages_format(tensor=PAGES.half()),
        pages_format(tensor=PAGES.bfloat16()),
        pages_format(tensor=torch.zeros(2, 2, 4, 4)),
        pages_format(rotary=kv.Rotary([1.0])),
        pages_format(rotary=kv.Rotary([0.5])),
        pages_format(rotary=kv.Rotary([1.0], start=2)),
        pages_format(rotary=kv.Rotary([1.0], interleaved=True)),
    ]
    documents = [
        kv.Document([1, 2]),
        kv.Document([1, 3]),
        kv.Document([2], preamble=[1]),
        kv.Document([1, 2], salt="a"),
        kv.Document([1, 2], adapter="a"),
    ]
    keys = [document.keys(each)[0] for document in documents for each in formats]
    assert len(set(keys)) == len(keys)
    assert pages_format(tensor=torch.zeros(5, 1, 16, 8)) == formats[0]
    assert pickle.loads(pickle.dumps(documents[2])) == documents[2]
