"""Tests the Python API of the block manager and the job tracker. The C++ tests cover the logic."""

import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import tiffin
from processes import ROOT
from tiffin import kv

SLIDING = kv.Attention.SLIDING
LAYOUT = kv.Layout(
    "model",
    [
        kv.Group("full", [0], "int64", [4], block_tokens=4),
        kv.Group("window", [1], "int64", [4], block_tokens=4, attention=SLIDING, window=5),
    ],
)


class Engine:
    """A toy engine in which each token's KV is the token itself."""

    def __init__(self, store=None, **options):
        pools = kv.Pools(LAYOUT, 12 * 32, max_tokens=32)
        self.memory = [np.zeros(pools.tensor_shape(group), np.int64) for group in range(2)]
        pages = kv.Pages(LAYOUT, [[tensor] for tensor in self.memory])
        self.manager = kv.BlockManager(pools, pages, store, **options)

    def serve(self, prompt):
        with self.manager.add(prompt) as sequence:
            while sequence.grow() and (step := sequence.step):
                for group, first in ((0, 0), (1, max(0, step.start - 4))):
                    table = sequence.page_table(group)
                    for at in range(first, step.stop):
                        slot = table[at // 4], at % 4
                        if at >= step.start:
                            self.memory[group][slot] = prompt[at]
                        assert self.memory[group][slot] == prompt[at]
                sequence.advance()
            return sequence.reused_tokens, sequence.loaded_tokens


def test_evicted_blocks_are_reloaded_and_a_dead_node_only_reduces_reuse(node):
    engine = Engine(tiffin.connect(node.address), store_timeout=0.2, max_events=1000)
    first, second = range(1, 30), range(101, 133)
    served = [engine.serve(prompt) for prompt in (first, first, second, first)]
    assert served == [(0, 0), (28, 0), (0, 0), (28, 28)]
    stored = [event for event in engine.manager.take_events() if event[1:3] == ("stored", 1)]
    assert [event.key for event in stored[:7]] == kv.Prompt(LAYOUT, first).keys(0)

    node.pause()
    assert engine.serve(second) == (0, 0)
    assert "timed out" in engine.manager.stats().last_store_error
    node.kill()
    assert engine.serve(first) == (0, 0)
    assert engine.manager.free_pages == [pool.pages for pool in engine.manager.pools]


def test_add_returns_none_when_full_and_raises_when_a_request_can_never_fit():
    manager = Engine().manager
    assert (manager.available_tokens, manager.demand(range(20), 12)) == (8, [2, 8])
    with manager.add(range(20), retention=[kv.Retention(80, duration=1.5)]) as sequence:
        assert (sequence.step, len(sequence)) == (range(8), 20)
        assert not manager.fits([1])
        assert manager.add([1]) is None
    assert manager.fits(range(20), 12)
    with pytest.raises(tiffin.InvalidArgument, match="hold sequences of 32"):
        manager.add(range(20), 13)
    with pytest.raises(tiffin.InvalidArgument, match="it was freed"):
        sequence.advance()


def test_the_manager_copies_pages_through_copy_page():
    copies = []

    def copy_page(*arguments):
        copies.append(arguments)
        if len(copies) == 1:
            manager.free_pages  # noqa: B018

    manager = kv.BlockManager(kv.Pools(LAYOUT, 4096), copy_page=copy_page)
    parent = manager.add([1, 2])
    parent.advance()
    child = parent.fork()
    with pytest.raises(tiffin.InvalidArgument, match="must not call the manager"):
        child.grow([3])
    assert child.grow([3])
    assert (copies[1:], len(child), child.page_table()) == ([(1, 0, 1), (0, 0, 1)], 3, [1])
    child.rewind(1)
    assert len(child) == 2


def test_a_sparse_models_fp8_latent_and_indexer_round_trip(store):
    config = {
        "num_hidden_layers": 3,
        "num_attention_heads": 8,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "index_head_dim": 128,
    }
    layout = kv.Layout("sparse", kv.model_groups(config, dtype=torch.float8_e4m3fn))
    layout = pickle.loads(pickle.dumps(layout))
    assert [layout.block_bytes(group) for group in range(2)] == [3 * 16 * 576, 3 * 16 * 132]
    source = [torch.randint(0, 256, (3, 4, 16, width), dtype=torch.uint8) for width in (576, 132)]
    target = [torch.zeros_like(tensor) for tensor in source]

    def pages(latent, indexer):
        return kv.Pages(layout, [latent.view(torch.float8_e4m3fn), indexer], layout.shards_of(5, 8))

    cache, prompt = kv.Cache(store), kv.Prompt(layout, range(20)).extended(range(20, 64))
    assert cache.save(prompt, pages(*source), [range(4)] * 2) == 64
    assert cache.load(prompt, pages(*target), [range(4)] * 2) == 64
    assert all(map(torch.equal, source, target))


def test_blocks_before_a_window_need_no_pages(store):
    cache, prompt = kv.Cache(store), kv.Prompt(LAYOUT, range(12))
    pages = kv.Pages(LAYOUT, [[np.ones((3, 4), np.int64)]] * 2)
    assert cache.save(prompt, pages, [range(3), [None, -1, 0]]) == 12
    assert (cache.match(prompt), cache.match(prompt, stop=11)) == (12, 0)


def test_a_job_that_lists_pages_twice_releases_them_once():
    tracker = kv.JobTracker()
    job = tracker.start("request", [5, 6, 5, 6], ranks=2)
    assert (tracker.held_pages, tracker.jobs_using([6, 7]), tracker.abandon("request")) == (
        2,
        [job],
        [job],
    )
    with pytest.raises(tiffin.InvalidArgument, match="one of the two writes"):
        tracker.start("other", [5], writes=True)
    assert [tracker.finish(job, rank) for rank in (0, 0, 1, 1)] == [
        None,
        None,
        ("request", [5, 6], True, True),
        None,
    ]
    assert (len(tracker), tracker.held_pages, tracker.jobs_of("request")) == (0, 0, [])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda: kv.model_groups(layers=4, kv_heads=8, head_dim=64, windows=[64, 128]),
            "need a model config",
        ),
        (lambda: kv.model_groups(), "give layers"),
        (lambda: kv.model_groups("/no/such/folder"), "No such file"),
        (lambda: kv.Group("kv", [0], "int8", [1], attention="sliding"), "kv.Attention"),
        (lambda: kv.Pools(LAYOUT, 10), "holds no sequence"),
        (lambda: kv.Pools(LAYOUT, 4096, split="fair"), "split is 'fair'"),
        (lambda: kv.Pools(LAYOUT, 4096, draft_tokens=-1), "draft_tokens is -1"),
        (
            lambda: kv.BlockManager(
                kv.Pools(LAYOUT, 4096), kv.Pages(LAYOUT, [[np.ones((1, 4), np.int64)]] * 2)
            ),
            "allocate the",
        ),
        (lambda: Engine().manager.add([1], -1), "max_new_tokens is -1"),
        (lambda: Engine().manager.add([1], retention=[kv.Retention(101)]), "priority 101"),
    ],
)
def test_bad_arguments_name_their_cause(call, cause):
    with pytest.raises(tiffin.InvalidArgument, match=cause):
        call()


@pytest.mark.timeout(900)  # The first run downloads the model.
def test_the_example_engine_evicts_offloads_and_reloads_with_unchanged_output():
    command = [sys.executable, ROOT / "examples" / "paged_engine.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = re.findall(
        r"(\d+) (?:requests at once|blocks evicted|offloaded|tokens reloaded)", done.stdout
    )
    assert len(counts) == 4
    assert min(map(int, counts)) >= 3
