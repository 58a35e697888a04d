"""Documents through vLLM's real scheduler. The rig checks every step's keys and values."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from vllm.config import KVEventsConfig, ModelConfig
from vllm.distributed.kv_events import BlockStored
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import RequestStatus

from document_rig import Block, DocumentRig, Layer, write_rows
from errands import errand, has_report, report_of
from rig import INDEXER, KV, LATENT, full, recurrent, sliding
from rig_workers import adapter
from tiffin.vllm import _log

PREAMBLE, QUESTION = range(1, 22), range(30, 39)
A, B, C = range(100, 137), range(200, 250), range(300, 313)


@pytest.fixture
def make(make_rig):
    return partial(make_rig, kind=DocumentRig)


@pytest.fixture
def warnings():
    with (
        mock.patch.object(_log.log, "warning") as warning,
        mock.patch.dict(_log.rate_limited._last_logged, clear=True),
    ):
        yield lambda: str(warning.call_args_list)


@pytest.fixture
def ask(store):
    """Serves a prompt, and gives its report."""

    def asked(rig, documents, mode="fast", preamble=PREAMBLE, question=QUESTION, **options):
        fields = options.pop("fields", {})
        ids, params = errand(preamble, documents, question, mode=mode, **options)
        reused = rig.serve(ids, wishes=params, **fields)
        report = report_of(store, params)
        assert report["reused_tokens"] == reused
        return report

    return asked


@pytest.fixture
def keep(ask):
    def kept(rig, *documents, **options):
        return [ask(rig, [one], "exact", question=(), store=True, **options) for one in documents]

    return kept


def outcome(report):
    return report["mode"], report["fallback"], report["document_tokens"]


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_unaligned_documents_in_another_order_and_engine(make, keep, ask, layout):
    keep(make(layout=layout, still="b", max_num_batched_tokens=32), A, B, C)
    rig = make(layout=layout, still="b", blocks=50)
    assert outcome(ask(rig, [C, B, A, C])) == ("fast", None, [13, 50, 37, 13])
    assert rig.free_blocks == 49


def test_a_block_of_several_kernel_pages(make, keep, ask):
    halves = partial(caches.create_kv_cache_views, kernel_block_size=8)
    with mock.patch.object(caches, "create_kv_cache_views", halves):
        rig = make()
    assert rig.ranks[0].tensors["a"].shape[2] == 8
    keep(rig, A, B)
    assert ask(rig, [B, A])["document_tokens"] == [50, 37]


def test_documents_need_no_preamble_and_no_question(make, keep, ask):
    rig = make()
    assert keep(rig, A, B, preamble=())[0]["preamble_keys"] == []
    assert ask(rig, [B, A], preamble=(), question=())["document_tokens"] == [50, 36]


@pytest.mark.parametrize(("group", "copies"), [(full(), 2), (full(a=LATENT, b=LATENT), 1)])
def test_each_distinct_rank_has_a_copy(make, keep, ask, store, group, copies):
    (alone,) = keep(make(group), A)
    rig = make(group, tp=2)
    first, second = keep(rig, A, B)
    assert len(first["keys"]) == copies * len(alone["keys"])
    assert first["preamble_keys"] == second["preamble_keys"] != []
    keys = first["keys"] + first["preamble_keys"]
    assert store.namespace(first["namespace"]).exists_many(keys) == [True] * len(keys)
    assert ask(rig, [B, A])["document_tokens"] == [50, 37]


def test_several_groups_and_layerwise_loads(make, keep, ask):
    with mock.patch("tiffin.vllm._internals.cache._LAYERS_THAT_WAIT", [Layer]):
        rig = make(full(), full(c=KV), settings={"layerwise": True})
    assert [report["reused_tokens"] for report in keep(rig, A, B)] == [0, 16]
    assert ask(rig, [B, A])["document_tokens"] == [50, 37]


@pytest.mark.parametrize(
    ("share", "reused"),
    [(None, [13, 50, 7]), (0, [13, 50, 37]), (0.9, [10, 0, 0]), (1, [11, 0, 0])],
)
def test_repair_computes_the_last_share(make, keep, ask, share, reused):
    rig = make()
    keep(rig, A, B, C)
    # With a share of 1, it finds the exact blocks that storing C left.
    assert outcome(ask(rig, [C, B, A], "repair", share=share)) == ("repair", None, reused)


def test_an_exact_report_counts_vllms_own_hit(make, ask):
    rig = make(enable_prefix_caching=True, role="kv_producer")
    assert outcome(ask(rig, [A, B], "exact")) == ("exact", None, [0, 0])
    assert outcome(ask(rig, [A, B, C], "exact")) == ("exact", None, [37, 38, 0])


def test_loading_ends_at_an_evicted_document_or_a_gap(make, keep, ask, store, warnings):
    rig = make()
    _, second, _ = keep(rig, A, B, C)
    ids, params = errand(PREAMBLE, [A, [5], C], mode="fast")
    del params["tiffin"]["documents"][1]
    assert rig.serve(ids, wishes=params) == 21 + 37
    store.namespace(second["namespace"]).remove(second["keys"][-1])
    assert outcome(ask(rig, [A, B, C])) == ("fast", None, [37, 0, 0])
    # Storing it left exact blocks too.
    missing = "the first document or its preamble is not stored"
    assert outcome(ask(rig, [B, A, C])) == ("exact", missing, [43, 0, 0])
    assert missing in warnings()
    keep(rig, B)
    assert outcome(ask(rig, [A, B, C])) == ("fast", None, [37, 50, 13])


def test_salts_adapters_and_preambles_keep_documents_apart(make, keep, ask, tmp_path):
    rig = make()
    kinds = [{}, {"cache_salt": "tenant"}, {"lora_request": adapter(1, tmp_path, 1)}]
    for number, fields in enumerate(kinds):
        fields["meaning"] = str(number)
        assert ask(rig, [B, A], fields=fields)["mode"] == "exact"
        keep(rig, A, B, fields=fields)
        assert outcome(ask(rig, [B, A], fields=fields)) == ("fast", None, [50, 37])
    assert ask(rig, [B, A], preamble=PREAMBLE[1:])["mode"] == "exact"


@pytest.mark.every_version
def test_stitched_kv_is_never_taken_for_exact(make, keep, ask, store):
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    rig = make(enable_prefix_caching=True, kv_events_config=events, blocks=26)
    keep(rig, A, B)
    publisher = rig.scheduler.kv_event_publisher = mock.Mock()
    puts = store.stats()["puts"]
    ids, params = errand(PREAMBLE, [B, A], QUESTION, mode="fast", report=None)
    served = [rig.add(ids, 70, wishes=params) for _ in range(3)]
    rig.run()
    assert sum(one.request.num_preemptions for one in served) > 0
    assert (store.stats()["puts"], rig.free_blocks) == (puts, 25)

    stored = [
        event
        for call in publisher.publish.call_args_list
        for event in call.args[0].events
        if isinstance(event, BlockStored)
    ]
    assert {event.medium for event in stored} == {"GPU"}
    true_hashes = set(rig.request([*ids, *[7] * 70]).block_hashes)
    assert not any(true_hashes.intersection(one.request.block_hashes) for one in served)
    # Only what storing B left: its own whole blocks.
    assert ask(rig, [B, A])["reused_tokens"] == 21 + 50 + 37
    assert rig.serve(ids) == 64


def test_a_failed_load_is_recomputed(make, keep, store, hold):
    rig = make(tp=2, enable_prefix_caching=True)
    first, _ = keep(rig, A, B)
    ids, params = errand(PREAMBLE, [B, A], QUESTION, mode="fast")
    gate, served = hold("load_documents"), rig.add(ids, 3, wishes=params)
    rig.run(until=lambda: served.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    store.namespace(first["namespace"]).remove(first["keys"][0])
    gate.set()
    rig.run()
    assert (served.reused, rig.free_blocks) == (0, 63)
    assert outcome(report_of(store, params)) == (
        "exact",
        "the documents could not be loaded",
        [0, 0],
    )


def test_an_aborted_load_holds_its_blocks_and_is_reported(make, keep, store, hold):
    rig = make()
    keep(rig, A)
    ids, params = errand(PREAMBLE, [A], QUESTION, mode="fast")
    gate, served = hold("load_documents"), rig.add(ids, wishes=params)
    rig.run(until=lambda: served.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    rig.scheduler.finish_requests(served.request.request_id, RequestStatus.FINISHED_ABORTED)
    rig.step()
    assert "ended before" in report_of(store, params)["fallback"]
    assert rig.free_blocks == 63 - 4
    gate.set()
    rig.run()
    assert rig.free_blocks == 63


@pytest.mark.every_version
@pytest.mark.parametrize("resets", [False, True])
def test_a_save_holds_its_blocks_and_its_report(make, store, hold, resets):
    rig = make(tp=2)
    ids, params = errand(PREAMBLE, [A], store=True)
    gate, served = hold("save_document"), rig.add(ids, wishes={"skip_save": True, **params})
    rig.run(until=served.request.is_finished)
    for _ in range(20):
        rig.step()
    assert (rig.free_blocks, has_report(store, params)) == (63 - 4, False)
    assert not resets or rig.scheduler.reset_prefix_cache(reset_connector=True)
    gate.set()
    rig.run()
    report = report_of(store, params)
    assert (bool(report["fallback"]), bool(report["keys"])) == (resets, True)
    assert rig.free_blocks == 63


def test_requests_go_on_without_the_node(make, keep, node, warnings):
    rig = make()
    keep(rig, A)
    node.kill()
    for wishes in ({"mode": "fast"}, {"store": True}):
        ids, params = errand(PREAMBLE, [A], **wishes)
        assert rig.serve(ids, wishes=params) == 0
    assert "falls back" in warnings()
    assert "a document is not stored" in warnings()


def test_a_bad_errand_runs_as_a_plain_request(make, keep, store, warnings):
    rig = make()
    keep(rig, A)
    ids, params = errand(PREAMBLE, [A], QUESTION, mode="fastest")
    assert rig.serve(ids, wishes=params) == 48
    assert "fastest" in warnings()


QUANTISED = replace(KV, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("groups", "options", "reason"),
    [
        ([full(), sliding()], {}, "--disable-hybrid-kv-cache-manager"),
        ([full(), recurrent()], {"enable_prefix_caching": True}, "recurrent state"),
        ([full(), recurrent(caching=False)], {}, "turn that on"),
        ([full(a=QUANTISED)], {}, "quantised"),
        ([full(a=LATENT, index=INDEXER)], {}, "quantised"),
        ([full()], {"tp": 2, "dcp": 2}, "context parallelism"),
        ([full()], {"lookahead": 1}, "looks ahead"),
        ([full()], {"settings": {}}, 'set "documents": true'),
        ([full()], {}, "attention could not be tried"),
    ],
)
def test_an_engine_that_cannot_move_kv_says_why(make_rig, keep, ask, groups, options, reason):
    rig = make_rig(*groups, **{"settings": {"documents": True}, **options})
    (stored,) = keep(rig, C, preamble=[1])
    report = ask(rig, [C], preamble=[1], question=[2])
    assert (stored["keys"], report["mode"]) == ([], "exact")
    assert reason in stored["fallback"]
    assert reason in report["fallback"]


@pytest.mark.every_version
@pytest.mark.parametrize("is_on", [False, True])
def test_the_models_layers_are_run_only_if_documents_are_on(make, ask, is_on):
    with mock.patch.object(Block, "forward", side_effect=RuntimeError("a fault")) as forward:
        rig = make(settings={"documents": True if is_on else None})
    assert forward.called == is_on
    assert ("could not be tried" if is_on else "documents are off") in ask(rig, [A])["fallback"]


def test_a_model_with_no_rotary_or_a_multimodal_one_is_refused(make, ask):
    with mock.patch.object(ModelConfig, "uses_mrope", True):
        rig = make()
    assert "multimodal" in ask(rig, [B], preamble=())["fallback"]
    assert ask(make(still="ab"), [A])["fallback"] == "the model has no rotary embedding"


def test_a_page_in_another_order_is_refused(make, ask):
    def values_first(self, layer, key, value, cache, slots):
        write_rows(cache, slots, torch.cat([value, key], -1))

    with mock.patch.object(Layer, "_write", values_first):
        rig = make()
    assert "orders its pages" in ask(rig, [A])["fallback"]


def test_requests_that_cannot_use_documents_say_why(make, keep, ask, store):
    assert "kv_consumer" in keep(make(role="kv_consumer"), A)[0]["fallback"]
    rig = make()
    keep(rig, A)
    embeddings = {"prompt_embeds": torch.zeros(67, 64), "prompt_is_token_ids": [True] * 67}
    assert "prompt embeddings" in ask(rig, [A], fields=embeddings)["fallback"]
    ids, params = errand(PREAMBLE, [A], QUESTION, mode="fast")
    assert rig.serve(ids, wishes={"skip_load": True, **params}) == 0
    assert "loads no KV" in report_of(store, params)["fallback"]
    ids, params = errand(PREAMBLE, [A], QUESTION, mode="fast")
    assert rig.serve(ids, wishes={"do_remote_decode": True, **params}) == 64
    assert "handed to a decoding engine" in report_of(store, params)["fallback"]


def test_the_blocks_of_a_scoped_prompt_go_with_their_namespace(make, ask, store):
    def scope(epoch):
        space.put("epoch", epoch.encode())
        return {"prefixes": {"namespace": "tiffin-prompts/0", "epoch": epoch}}

    space, first, second = store.namespace("tiffin-prompts/0"), make(), make()
    before = scope("a" * 32)
    assert ask(first, [A, B], "exact", **before)["reused_tokens"] == 0
    assert ask(second, [A, B], "exact", **before)["document_tokens"] == [len(A), len(B)]
    assert ask(make(), [A, B], "exact")["reused_tokens"] == 0

    space.invalidate()
    ask(first, [A, B], "exact", **before)  # It was sent before the deletion.
    assert space.invalidate() == 0
    assert ask(first, [A, B], "exact", **scope("b" * 32))["reused_tokens"] == 0
