"""Tests block keys, and saving and loading KV blocks with real tensors."""

import json
import random

import numpy as np
import pytest
import torch

import tiffin
from key_reference import block_keys
from processes import ROOT, run_python
from tiffin import kv

VECTORS = ROOT / "docs" / "key-vectors.json"
GROUP = kv.Group("kv", layers=range(3), dtype="bfloat16", page_shape=(2, 16, 32))
LAYOUT = kv.Layout("model", [GROUP])


def test_the_published_vectors_follow_from_the_specification():
    cases = json.loads(VECTORS.read_text())
    cases += json.loads(VECTORS.with_name("canonical-key-vectors.json").read_text())
    assert len(cases) == 7 + 2
    for case in cases:
        assert block_keys(case) == case["keys"]


def test_processes_with_different_environments_share_the_published_keys(node):
    script = """
        import json
        from tiffin import kv
        cache = kv.Cache(tiffin.connect(sys.argv[1]))
        for case in json.load(open(sys.argv[2], encoding="utf-8")):
            groups = [kv.Group(**group) for group in case["groups"]]
            layout = kv.Layout(case["model"], groups, case["revision"])
            media = {kv.Media(**item) for item in case["media"]}
            prompt = kv.Prompt(
                layout, case["tokens"], adapter=case["adapter"], salt=case["salt"], media=media
            )
            assert [key.hex() for key in prompt.keys(case["group"], case["shard"])] == case["keys"]
            print(cache.match(prompt), end=" ")
            if sys.argv[3] == "save":
                import numpy as np
                dtypes = {"bfloat16": np.uint16, "uint8": np.uint8}
                tensors = [
                    [np.ones((4, *group.page_shape), dtypes[group.dtype]) for _ in group.layers]
                    for group in groups
                ]
                for shard in range(groups[0].shards):
                    cache.save(prompt, kv.Pages(layout, tensors, shard), [range(4)] * len(groups))
    """
    first = run_python(script, node.address, VECTORS, "save", PYTHONHASHSEED="1", LC_ALL="C")
    second = run_python(script, node.address, VECTORS, "match", PYTHONHASHSEED="2", TZ="UTC-9")
    assert (first, second) == ("0 0 0 4 0 8 0", "8 8 8 8 8 8 8")


def engine_cache(order, fill):
    """Return a [layer, page, head, token, width] tensor whose memory is laid out in `order`."""
    sizes = dict(zip("LBHNC", (3, 10, 2, 16, 32), strict=True))
    memory = fill([sizes[axis] for axis in order]).view(torch.bfloat16)
    return memory.permute([order.index(axis) for axis in "LBHNC"])


def random_bits(shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, generator=generator)


def zero_bits(shape):
    return torch.zeros(shape, dtype=torch.int16)


@pytest.mark.parametrize("saved_as", ["LBHNC", "LBNHC", "LHBNC"])
@pytest.mark.parametrize("loaded_as", ["LBHNC", "BLNHC", "BHLCN"])
def test_loaded_pages_are_bit_identical_in_any_memory_order(store, saved_as, loaded_as):
    source, target = engine_cache(saved_as, random_bits), engine_cache(loaded_as, zero_bits)
    cache, prompt = kv.Cache(store), kv.Prompt(LAYOUT, range(70))
    assert cache.save(prompt, kv.Pages(LAYOUT, [source]), [[7, 2, 9, 0]]) == 64
    assert cache.load(prompt, kv.Pages(LAYOUT, [target]), [torch.tensor([1, 8, 3, 4])]) == 64
    source, target = source.view(torch.int16), target.view(torch.int16)
    assert torch.equal(target[:, [1, 8, 3, 4]], source[:, [7, 2, 9, 0]])
    assert not target[:, [0, 2, 5, 6, 7, 9]].any()


def test_background_save_lease_and_load(store):
    cache, tables = kv.Cache(store), [range(10)]
    pages = kv.Pages(LAYOUT, [engine_cache("LBHNC", random_bits)])
    assert cache.submit_save(kv.Prompt(LAYOUT, range(48)), pages, tables).result() == 48
    longer = kv.Prompt(LAYOUT, np.arange(160, dtype=np.int32))
    prefix = cache.submit_lease(longer).result()
    assert prefix.tokens == 48
    assert cache.submit_load(longer, pages, tables, lease=prefix).result() == 48
    stats = store.stats()
    assert (stats["leases"], stats["hits"], stats["misses"]) == (0, 3, 7)
    assert cache.save(longer, pages, tables, start=48) == 160
    assert store.stats()["puts"] == 10
    assert kv.Cache(store.namespace("other")).match(longer) == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: kv.Prompt(LAYOUT, [1, -1]), "has -1"),
        (lambda: kv.Prompt(LAYOUT, torch.tensor([2**32])), "has 4294967296"),
        (lambda: kv.Prompt(LAYOUT, [1.5]), "must be an int"),
        (lambda: kv.Prompt(LAYOUT, torch.ones(4)), "integers"),
        (lambda: kv.Prompt(LAYOUT, torch.ones(1, 4, dtype=torch.long)), "1-D"),
        (lambda: kv.Prompt(LAYOUT, [1], salt=5), "salt must be"),
        (lambda: kv.Prompt(LAYOUT, [1], media=[kv.Media("image", 1, 1)]), "none of the prompt"),
        (lambda: kv.Prompt(LAYOUT, [1]).keys(group=1), "no shard 0 of group 1"),
        (lambda: kv.Layout("model", [kv.Group("kv", [0], "fp16", [1])]), "unknown dtype"),
        (lambda: kv.Pages(LAYOUT, [torch.ones(3, 1, 2, 16, 32).half()]), "a tensor is float16"),
        (lambda: kv.Pages(LAYOUT, [torch.ones(2, 1, 2, 16, 32).short()]), "3 layers and 2"),
        (lambda: kv.Pages(LAYOUT, [torch.ones(3, 1, 16, 2, 32).short()]), r"\[pages, 2, 16, 32\]"),
    ],
)
def test_bad_arguments_name_their_cause(call, cause):
    with pytest.raises(tiffin.InvalidArgument, match=cause):
        call()


def test_keys_follow_the_specification_at_every_length_of_input():
    group = {
        "name": "kv",
        "layers": [0],
        "dtype": "uint8",
        "page_shape": [1],
        "page_format": "",
        "shards": 1,
    }
    for length in range(1, 400):
        case = {"model": "m", "revision": "", "adapter": "", "salt": "s" * length, "media": []}
        case |= {
            "groups": [{**group, "block_tokens": length}],
            "tokens": range(length),
            "group": 0,
            "shard": 0,
        }
        layout = kv.Layout("m", [kv.Group(**case["groups"][0])])
        (key,) = kv.Prompt(layout, range(length), salt=case["salt"]).keys()
        assert [key.hex()] == block_keys(case)


def test_keys_follow_the_specification_for_any_block_size_media_and_growth():
    rng = random.Random(1)
    case = json.loads(VECTORS.read_text())[1]
    for size in [*range(1, 70), 256, 512]:
        case["groups"][0]["block_tokens"] = size
        case["tokens"] = tokens = [
            rng.getrandbits(32) for _ in range(rng.randrange(size, 12 * size))
        ]
        cut = rng.randint(1, len(tokens))
        case["media"] = [
            {"id": f"image-{number}", "offset": rng.randrange(cut), "length": 1}
            for number in range(rng.randrange(3))
        ]
        layout = kv.Layout(case["model"], [kv.Group(**case["groups"][0])], case["revision"])
        media = [kv.Media(**item) for item in case["media"]]
        prompt = kv.Prompt(layout, tokens[:cut], adapter=case["adapter"], media=media)
        assert list(map(bytes.hex, prompt.extended(tokens[cut:]).keys())) == block_keys(case)


def test_invalid_uses_of_the_canonical_form_are_refused():
    def layout_with(canonical):
        group = kv.Group("kv", [0], "int16", (16, 8), shards=2, canonical=canonical)
        return kv.Layout("model", [group])

    with pytest.raises(tiffin.InvalidArgument, match=r"give a kv\.Canonical"):
        layout_with(True)
    layout, tensors = layout_with(kv.Canonical()), [[zero_bits((1, 2, 16, 8))]]
    with pytest.raises(tiffin.InvalidArgument, match="index, count"):
        kv.Pages(layout, tensors, savers=[(0,)])
    with pytest.raises(tiffin.InvalidArgument, match="0 layers in stage 1"):
        kv.Pages(layout, tensors, stage=1)
    with pytest.raises(tiffin.InvalidArgument, match="canonical group"):
        kv.Pools(layout, "1MiB", max_tokens=16)
