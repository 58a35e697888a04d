"""Tests the native HiCache back end, as SGLang's factory builds it, on SGLang's host pools."""

import contextlib
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers import cache_controller
from sglang.srt.mem_cache import utils as hashing
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

import tiffin
from host_pools import (
    LAYERS,
    PAGE,
    PAGES,
    compressed,
    config_with,
    contents,
    indexer,
    mamba,
    mha,
    mla,
    page_keys,
    scrambled,
    slots,
)
from processes import Node, eventually
from tiffin.sglang import _model, _updates

PLUG_IN = {"backend_name": "tiffin", "module_path": "tiffin.sglang", "class_name": "TiffinStorage"}
KEYS = page_keys(3)
LAYOUTS = ["layer_first", "page_first", "page_first_direct"]
KV_POOLS = {
    f"{kind.__name__}-{layout}": partial(kind, layout) for kind in (mha, mla) for layout in LAYOUTS
} | {"mha-page_head": partial(mha, "page_head")}
SIDE_POOLS = {
    "indexer": (PoolName.INDEXER, indexer),
    "mamba": (PoolName.MAMBA, mamba),
    "window": (PoolName.SWA, mha),
    "compressed": (PoolName.DEEPSEEK_V4_C4, partial(compressed, "layer_first")),
    # These two pools do not expose their pages' addresses.
    "staged indexer": (PoolName.INDEXER, partial(indexer, "layer_first")),
    "staged mamba": (PoolName.MAMBA, partial(mamba, side_state=True)),
}


def weights_in(folder):
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(b"weights")
    return str(folder)


def change_engine(**arguments):
    runtime_context.get_context().override("test", **arguments)


@pytest.fixture(autouse=True)
def engine_arguments(folder, monkeypatch):
    monkeypatch.setattr(_updates, "_count", 0)
    monkeypatch.setattr(_model, "_revision_counts", {})
    with runtime_context.get_context().override_server_args():
        change_engine(model_path=weights_in(folder / "model"))
        yield


@pytest.fixture
def attach(node):
    """Attaches a back end to its pools in the order that HiCache's controller does."""

    def attach(pool, sides=None, settings=None, **config):
        extra = {**PLUG_IN, "address": node.address, **(settings or {})}
        backend = StorageBackendFactory.create_backend(
            "dynamic", config_with(extra, **config), pool
        )
        stack.callback(backend.close)
        backend.register_mem_pool_host(pool)
        for name, host in {PoolName.KV: pool, **(sides or {})}.items():
            backend.register_mem_host_pool_v2(host, name)
        backend.on_host_pools_registered()
        return backend

    with contextlib.ExitStack() as stack:
        yield attach


def save(backend, keys=KEYS):
    return backend.batch_set_v1(keys, slots(backend.mem_pool_host, range(len(keys))))


def load(backend, keys=KEYS):
    return backend.batch_get_v1(keys, slots(backend.mem_pool_host, range(len(keys))))


def transfer(backend, name, keys, pages):
    return PoolTransfer(name, slots(backend.registered_pools[name], pages), keys=keys)


def save_side(backend, name, keys, pages):
    chosen = transfer(backend, name, [keys[page] for page in pages], pages)
    assert backend.batch_set_v2([chosen]) == {name: [True] * len(pages)}


@pytest.mark.parametrize("make_pool", KV_POOLS.values(), ids=KV_POOLS)
def test_v1_moves_pages_between_engines_and_touches_no_others(attach, make_pool):
    source, target = scrambled(make_pool()), scrambled(make_pool())
    writer, reader = attach(source), attach(target)
    assert reader.batch_exists(KEYS) == 0
    assert writer.batch_set_v1(KEYS, slots(source, [5, 0, PAGES - 1])) == [True] * 3

    expected = contents(target, range(PAGES))
    expected[PAGES - 1], expected[2], expected[7] = contents(source, [5, 0, PAGES - 1])
    keys = [*KEYS[:2], "absent", KEYS[2]]
    assert reader.batch_exists(keys) == 2
    assert reader.batch_get_v1(keys, slots(target, [PAGES - 1, 2, 3, 7])) == [
        True,
        True,
        False,
        True,
    ]
    assert contents(target, range(PAGES)) == expected


@pytest.mark.parametrize("make_pool", KV_POOLS.values(), ids=KV_POOLS)
def test_generic_calls(attach, make_pool):
    source, target = scrambled(make_pool()), scrambled(make_pool())
    writer, reader = (attach(pool, settings={"interface_v1": 0}) for pool in (source, target))
    pages = [source.get_data_page(page * PAGE) for page in range(3)]
    assert writer.batch_set(KEYS[:2], pages[:2])
    assert writer.set(KEYS[2], pages[2])

    assert reader.batch_exists([*KEYS, "absent"]) == 3
    assert [reader.exists(KEYS[0]), reader.exists("absent")] == [True, False]
    buffers = [target.get_dummy_flat_data_page() for _ in range(3)]
    *loaded, miss = reader.batch_get([*KEYS[:2], "absent"], buffers)
    assert miss is None
    for page, flat in enumerate([*loaded, reader.get(KEYS[2])]):
        target.set_from_flat_data_page(page * PAGE, flat)
    assert contents(target, range(3)) == contents(source, range(3))


def test_flat_pages_and_in_place_pages_have_different_keys(attach):
    # In this layout both kinds of page have the same size, but a different byte order.
    pool = scrambled(mha("layer_first"))
    backend = attach(pool)
    assert backend.set(KEYS[0], pool.get_data_page(0))
    assert load(backend, KEYS[:1]) == [False]


@pytest.mark.parametrize(("name", "make_pool"), SIDE_POOLS.values(), ids=SIDE_POOLS)
def test_v2_moves_the_pages_of_each_pool(attach, name, make_pool):
    writer, reader = (attach(scrambled(mla()), {name: scrambled(make_pool())}) for _ in range(2))
    names, keys = [PoolName.KV, name], page_keys(20)
    saved = writer.batch_set_v2([transfer(writer, one, keys, range(20)) for one in names])
    assert saved == {one: [True] * 20 for one in names}

    before = {one: contents(reader.registered_pools[one], range(PAGES)) for one in names}
    wanted = [*keys, "absent"]
    loaded = reader.batch_get_v2([transfer(reader, one, wanted, range(2, 23)) for one in names])
    assert loaded == {one: [True] * 20 + [False] for one in names}
    for one in names:
        before[one][2:22] = contents(writer.registered_pools[one], range(20))
        assert contents(reader.registered_pools[one], range(PAGES)) == before[one]


def test_a_hit_ends_where_every_pool_has_what_it_needs(attach):
    sides = {PoolName.INDEXER: indexer(), PoolName.MAMBA: mamba(), PoolName.SWA: mha()}
    backend, keys = attach(mla(), sides), page_keys(10)
    save(backend, keys[:9])
    save_side(backend, PoolName.INDEXER, keys, [0, 1, 2, 3, 4, 5, 6, 8])
    save_side(backend, PoolName.MAMBA, keys, [1, 3, 5, 7, 9])
    save_side(backend, PoolName.SWA, keys, [0, 2, 3, 5, 6, 7])
    index = PoolTransfer(PoolName.INDEXER)
    state = PoolTransfer(PoolName.MAMBA, keys=[""], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    window = PoolTransfer(PoolName.SWA, keys=["", ""], hit_policy=PoolHitPolicy.TRAILING_PAGES)

    def ends(*transfers):
        result = backend.batch_exists_v2(keys, list(transfers))
        assert result.kv_hit_pages == max(result.restorable_prefix_pages)
        return result.restorable_prefix_pages

    assert ends(index) == [1, 2, 3, 4, 5, 6, 7]
    assert ends(state) == [2, 4, 6, 8]
    assert ends(window) == [1, 4, 7, 8]
    assert ends(index, state, window) == [4]
    longest = backend.batch_exists_v2(keys, [index, state, window]).extra_pool_hit_pages
    assert longest == {"kv": 9, "indexer": 7, "mamba": 8, "swa": 8}


def test_block_groups_report_their_own_end_and_do_not_shorten_the_hit(attach):
    name, keys = PoolName.DEEPSEEK_V4_C128, page_keys(10)
    backend = attach(mla(), {name: compressed()})
    save(backend, keys)
    save_side(backend, name, keys, [1, 2, 4, 5, 8])
    groups = PoolTransfer(name, hit_policy=PoolHitPolicy.BLOCK_GROUPS, block_pages=3, group_pages=2)
    result = backend.batch_exists_v2(keys, [groups])
    assert (result.kv_hit_pages, result.extra_pool_hit_pages[name]) == (10, 6)


def test_a_logical_pool_has_a_hit_only_where_another_pool_does(attach):
    name = PoolName.DEEPSEEK_V4_C4
    backend = attach(LogicalHostPool(PAGES * PAGE, PAGE), {name: compressed()})
    assert save(backend) == [True] * 3
    assert backend.batch_exists(KEYS) == 0
    assert backend.batch_exists_v2(KEYS, [PoolTransfer(name)]).kv_hit_pages == 0
    save_side(backend, name, KEYS, [0, 1])
    assert backend.batch_exists_v2(KEYS, [PoolTransfer(name)]).kv_hit_pages == 2
    assert load(backend, KEYS[:2]) == [True, True]


@pytest.mark.parametrize(
    ("pool", "config", "engine"),
    [
        ({}, {"model_name": "other"}, {}),
        ({}, {"tp_rank": 1}, {}),
        ({}, {"tp_size": 4}, {}),
        ({}, {"pp_size": 2}, {}),
        ({}, {"attn_cp_size": 2}, {}),
        ({}, {"settings": {"namespace": "other"}}, {}),
        ({}, {"settings": {"revision": "other"}}, {}),
        ({"dtype": torch.float16}, {}, {}),
        ({"layout": "page_first_direct"}, {}, {}),
        ({"heads": 4, "width": 8}, {}, {}),
        ({}, {}, {"kv_cache_dtype": "fp8_e5m2"}),
        ({}, {}, {"quantization": "awq"}),
        ({}, {}, {"attention_backend": "triton"}),
        ({}, {}, {"weight_version": "2"}),
        ({}, {}, {"lora_target_modules": {"q_proj"}}),
        ({}, {}, {"max_lora_rank": 8}),
        ({}, {}, {"mamba_ssm_dtype": "float16"}),
        ({}, {}, {"mm_process_config": {"image": {"max_pixels": 1}}}),
        ({}, {}, {"forward_hooks": [{"hook_factory": "steer"}]}),
    ],
    ids=lambda changes: "+".join(changes),
)
def test_engines_that_differ_share_nothing(attach, pool, config, engine):
    # All these pages have the same size, so only their keys distinguish them.
    assert save(attach(mha(), tp_size=2)) == [True] * 3
    assert attach(mha(), tp_size=2).batch_exists(KEYS) == 3
    change_engine(**engine)
    other = attach(mha(**pool), **{"tp_size": 2, **config})
    assert (other.batch_exists(KEYS), load(other)) == (0, [False] * 3)


@pytest.mark.parametrize("changed", ["model", "draft", "adapter"])
def test_other_files_under_the_same_path_share_nothing(attach, folder, changed):
    adapter = LoRARef(lora_name="tuned", lora_path=weights_in(folder / "adapter"))
    change_engine(speculative_draft_model_path=weights_in(folder / "draft"), lora_paths=[adapter])
    save(attach(mha()))
    assert attach(mha()).batch_exists(KEYS) == 3
    (folder / "new").write_bytes(b"WEIGHTS")
    (folder / "new").replace(folder / changed / "model.safetensors")
    assert attach(mha()).batch_exists(KEYS) == 0


def test_a_revision_or_a_commit_of_the_hub_stands_for_the_files(attach, folder):
    for host in ("one", "two"):
        repository = folder / host / "models--maker--tiny"
        snapshot = repository / "snapshots" / ("a" * 40)
        snapshot.mkdir(parents=True)
        (snapshot / "config.json").write_text("{}")
        change_engine(model_path="maker/tiny", revision="a" * 40, download_dir=str(folder / host))
        for backend in (attach(mha()), attach(mha(), settings={"revision": "mine"})):
            assert backend.batch_exists(KEYS) == (3 if host == "two" else 0)
            save(backend)


def test_ranks_share_latent_pages_but_not_their_own_state(attach):
    sides = {PoolName.INDEXER: indexer, PoolName.MAMBA: mamba, PoolName.DRAFT: mha}
    first, second = (
        attach(
            mla(),
            {name: make() for name, make in sides.items()},
            is_mla_model=True,
            tp_rank=rank,
            tp_size=2,
        )
        for rank in range(2)
    )
    save(first)
    for name in sides:
        save_side(first, name, KEYS, range(3))
    hits = second.batch_exists_v2(KEYS, [*map(PoolTransfer, sides)]).extra_pool_hit_pages
    assert hits == {"kv": 3, "indexer": 3}


def test_an_update_of_the_weights_ends_all_use_of_the_store(attach, caplog):
    backend, version = attach(mha()), runtime_context.get_serving().weight_version
    save(backend)
    for now in ("2", version):
        change_engine(weight_version=now)
        assert (backend.batch_exists(KEYS), load(backend)) == (0, [False] * 3)
        assert save(backend, ["new"]) == [False]
    assert "the weights have changed" in caplog.text
    assert attach(mha()).batch_exists(["new"]) == 0


def update_weights(method):
    """Call SGLang's own updater. The call fails without a model, but still counts as an update."""
    with pytest.raises(TypeError):
        getattr(WeightUpdater, method)()


@pytest.mark.parametrize("settings", [{}, {"revision": "mine"}], ids=["files", "revision"])
@pytest.mark.parametrize(
    "method", ["update_weights_from_disk", "update_weights_from_ipc", "begin_weight_update"]
)
def test_an_update_with_no_new_version_is_seen(attach, method, settings):
    backend = attach(mha(), settings=settings)
    save(backend)
    update_weights(method)
    assert (backend.batch_exists(KEYS), save(backend, ["new"])) == (0, [False])
    assert attach(mha(), settings=settings).batch_exists(KEYS) == 0


def test_harmless_settings_keep_sharing_and_variables_count(attach, monkeypatch):
    save(attach(mha()))
    change_engine(port=1, nccl_port=2, node_rank=1, mem_fraction_static=0.5, hicache_ratio=3)
    monkeypatch.setenv("SGLANG_RUN_ID", "another")
    assert attach(mha()).batch_exists(KEYS) == 3
    monkeypatch.setenv("SGLANG_DSV4_FP4_DEQUANT", "1")
    assert attach(mha()).batch_exists(KEYS) == 0


@pytest.mark.parametrize(("started", "hits"), [(+60, 3), (-60, 0)])
def test_files_newer_than_the_engine_are_not_shared(attach, monkeypatch, started, hits):
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: time.time() + started)
    save(attach(mha()))
    monkeypatch.setattr(_model, "_PROCESS_ID", "another engine's")
    assert attach(mha()).batch_exists(KEYS) == hits


def test_a_first_attach_to_a_running_engine_shares_nothing(attach, monkeypatch):
    save(attach(mha()))
    monkeypatch.setattr(_updates, "_is_watching", False)

    def attach_hicache_storage_wrapped():
        return attach(mha())

    # The scheduler cannot be imported without a GPU's packages.
    scheduler = Path(cache_controller.__file__).with_name("scheduler.py").read_text()
    assert f"def {attach_hicache_storage_wrapped.__name__}(" in scheduler
    assert attach_hicache_storage_wrapped().batch_exists(KEYS) == 0


def flood(node):
    with tiffin.connect(node.address) as store:
        for key in range(160):
            store.put(str(key), bytes(1 << 20))


def test_a_hit_survives_eviction_until_it_is_read(attach, node):
    backend = attach(mha(), settings={"lease_ttl": 600})
    save(backend)
    assert backend.batch_exists(KEYS[:2]) == 2
    flood(node)
    assert load(backend) == [True, True, False]
    assert eventually(lambda: flood(node) or backend.batch_exists(KEYS) == 0)


def test_a_hit_is_still_read_after_its_lease_has_run_out(attach):
    backend = attach(mha(), settings={"lease_ttl": 0.001})
    save(backend)
    assert backend.batch_exists(KEYS) == 3
    time.sleep(0.05)
    assert load(backend) == [True] * 3


def test_a_dead_node_gives_misses_until_it_is_back(attach, node, caplog):
    pool = scrambled(mla())
    backend = attach(pool, {PoolName.MAMBA: mamba()})
    state = transfer(backend, PoolName.MAMBA, KEYS, range(3))
    save(backend)
    assert backend.batch_exists(KEYS) == 3
    node.kill()

    before = contents(pool, range(PAGES))
    for one in (backend, attach(pool, {PoolName.MAMBA: mamba()})):
        assert one.batch_exists(KEYS) == one.batch_exists_v2(KEYS, [state]).kv_hit_pages == 0
        assert load(one) == save(one) == [False] * 3
        assert one.batch_get_v2([state]) == one.batch_set_v2([state]) == {"mamba": [False] * 3}
        assert one.batch_get(KEYS) == [None] * 3
        assert not one.set(KEYS[0], pool.get_data_page(0))
    assert contents(pool, range(PAGES)) == before
    assert caplog.text.count("the store failed") == 2  # Once for each back end.

    node.start()
    assert save(one) == [True] * 3
    assert (backend.batch_exists(KEYS), load(backend)) == (3, [True] * 3)


def test_a_stalled_node_costs_one_timeout(attach, node):
    backend = attach(mha(), settings={"timeout": "0.5"})
    save(backend)
    node.pause()
    began = time.monotonic()
    for _ in range(20):
        assert (backend.batch_exists(KEYS), save(backend, ["new"])) == (0, [False])
    assert time.monotonic() - began < 4


def test_clear_drops_this_model_only(attach):
    backend, peer, other = attach(mha()), attach(mha()), attach(mha(), model_name="other")
    assert save(backend) == save(other) == [True] * 3
    assert backend.clear()
    assert (peer.batch_exists(KEYS), other.batch_exists(KEYS)) == (0, 3)


def test_a_clear_that_the_node_missed_is_retried(attach, folder):
    disk = ["--disk", folder / "disk", "--disk-size", "256MiB"]
    with Node(folder / "durable", "--memory", "64MiB", *disk) as node:
        backend, peer = (attach(mha(), settings={"address": node.address}) for _ in range(2))
        save(backend)
        node.stop()
        assert not backend.clear()
        node.start()
        assert eventually(lambda: peer.batch_exists(KEYS) == 3)
        assert backend.batch_exists(KEYS) == peer.batch_exists(KEYS) == 0


@pytest.mark.parametrize(
    "indices",
    [
        torch.arange(PAGES * PAGE, (PAGES + 1) * PAGE),
        torch.arange(-PAGE, 0),
        torch.arange(1, PAGE + 1),
        torch.arange(2 * PAGE),
        None,
    ],
    ids=["beyond", "negative", "unaligned", "too many", "none"],
)
def test_bad_indices_move_nothing(attach, caplog, indices):
    pool = scrambled(mha())
    backend, before = attach(pool), contents(pool, range(PAGES))
    save(backend)
    assert backend.batch_get_v1(KEYS[2:], indices) == [False]
    assert backend.batch_set_v1(["new"], indices) == [False]
    assert contents(pool, range(PAGES)) == before
    assert "give one whole page for each key" in caplog.text


def test_stats_give_each_transfer_once(attach):
    backend = attach(mha())
    save(backend, KEYS[:2])
    load(backend, [KEYS[0], "absent"])
    stats = backend.get_stats()
    assert (stats.backup_pgs, stats.prefetch_pgs) == ([2], [1])
    assert min(stats.backup_bandwidth + stats.prefetch_bandwidth) > 0
    assert backend.get_stats().backup_pgs == []


@pytest.mark.parametrize(
    ("config", "engine", "message"),
    [
        ({"settings": {"adress": "x"}}, {}, "did you mean 'address'"),
        ({"settings": {"timeout": "soon"}}, {}, "timeout is 'soon'; give 0.001 to 600"),
        ({"settings": {"address": ""}}, {}, "has no address"),
        ({"should_split_heads": True}, {}, "drop `tp_lcm_size`"),
        ({}, {"load_format": "dummy"}, "name them with the setting `revision`"),
        ({}, {"model_path": "s3://bucket/model"}, "name them with the setting `revision`"),
    ],
)
def test_an_unsupported_configuration_fails_the_attach(attach, config, engine, message):
    change_engine(**engine)
    with pytest.raises(tiffin.InvalidArgument, match=message):
        attach(mha(), **config)


@contextlib.contextmanager
def controller_over(pools, extra_config):
    device_pool = MLATokenToKVPool(PAGE, PAGE, torch.bfloat16, 32, 8, LAYERS, "cpu", False)
    entries = [PoolEntry(name, pool, device_pool, int) for name, pool in pools.items()]
    controller = HybridCacheController(
        SimpleNamespace(get_kvcache=lambda: device_pool),
        HostPoolGroup(entries),
        PAGE,
        tp_group=None,
        load_cache_event=threading.Event(),
        storage_backend="dynamic",
        model_name="tiny",
        storage_backend_extra_config=extra_config,
    )
    try:
        yield controller
    finally:
        controller.detach_storage_backend()


@pytest.mark.parametrize("settings", [{}, {"interface_v1": 0}], ids=["default", "generic"])
def test_hicaches_controller_backs_up_and_prefetches_a_hybrid_model(node, monkeypatch, settings):
    # SGLang would compile its hash function first.
    monkeypatch.setattr(cache_controller, "ensure_native_hash", lambda: None)
    monkeypatch.setattr(
        hashing, "get_native_hash", lambda tokens, *_: page_keys(len(tokens) // PAGE)
    )
    kinds = {PoolName.KV: mla, PoolName.INDEXER: indexer, PoolName.MAMBA: mamba}
    source, target = ({name: scrambled(make()) for name, make in kinds.items()} for _ in range(2))
    extra = {**PLUG_IN, "address": node.address, **settings}

    def sides(state_slot):
        state = PoolTransfer(PoolName.MAMBA, torch.tensor([state_slot]), keys=KEYS[-1:])
        state.hit_policy = PoolHitPolicy.TRAILING_PAGES
        return [PoolTransfer(PoolName.INDEXER, indices_from_pool=PoolName.KV), state]

    one_rank = {"tp_rank": 0, "pp_rank": 0, "attn_dcp_rank": 0}
    with (
        runtime_context.get_parallel().override(**one_rank),
        controller_over(source, dict(extra)) as writer,
        controller_over(target, dict(extra)) as reader,
    ):
        assert (reader.page_get_func == reader._page_get_zero_copy) == (not settings)
        indices = slots(source[PoolName.KV], [5, 0, 9])
        writer.write_storage(indices, [0] * 3 * PAGE, KEYS, extra_pools=sides(7))
        assert writer.ack_backup_queue.get(timeout=30).completed_tokens == 3 * PAGE

        reader.prefetch(CacheRequestHandle("one", 0), [0] * 5 * PAGE, extra_pools=sides(2))
        hit = reader.prefetch_hit_queue.get(timeout=30)
        assert hit.storage_hit_count == 3 * PAGE
        # Between the lookup and the read, the scheduler allocates pages for the hit.
        hit.host_indices = slots(target[PoolName.KV], [1, 2, 3])
        reader.prefetch_buffer.put(hit)
        pages, state, end = (reader.ack_prefetch_queue.get(timeout=30) for _ in range(3))
        assert (pages.completed_tokens, state.pool_hits["mamba"]) == (3 * PAGE, 1)
        assert end.completed_req

    for name in (PoolName.KV, PoolName.INDEXER):
        assert contents(target[name], [1, 2, 3]) == contents(source[name], [5, 0, 9])
    assert contents(target[PoolName.MAMBA], [2]) == contents(source[PoolName.MAMBA], [7])
