"""Tests what a request can ask of the store, and what its response says."""

import importlib.util
from unittest import mock

import pytest

from harness import full, sliding
from processes import eventually
from stored import kv_objects
from tiffin.vllm import _log

pytestmark = pytest.mark.every_version

PROMPT = range(1, 134)


def hints(*actions):
    listed = [{"action_type": f"cpu.{kind}", "payload": payload} for kind, payload in actions]
    return {"kv_hints": {"actions": listed}}


def report(harness, ids=PROMPT, params=None, **options):
    served = harness.add(ids, transfer_params={"tiffin_explain": True, **(params or {})}, **options)
    harness.run()
    return served.handoff["tiffin_cache"]


def retained_blocks(store, records=1):
    # The engine's description has a soft pin too.
    return store.stats()["soft_pinned_objects"] - records - 1


def test_a_response_says_what_was_reused_and_why_no_more(make_harness, store):
    first = make_harness()
    assert report(first) == {
        "loaded_tokens": 0,
        "tiers": {},
        "engine_tokens": 0,
        "reason": "absent",
        "saved_tokens": 128,
        "retained_seconds": {},
    }
    second = make_harness(enable_prefix_caching=True)
    served = second.add(PROMPT[:70])
    second.run()
    assert served.handoff == {"tiffin_cache": {"loaded_tokens": 64, "tiers": {"memory": 64}}}
    explained = report(second)
    assert [explained[name] for name in ("engine_tokens", "loaded_tokens", "reason")] == [
        64,
        64,
        "complete",
    ]
    assert report(first, params={"skip_load": True})["reason"] == "skipped"


def test_a_dead_node_is_given_as_the_reason(make_harness, node):
    harness = make_harness()
    node.kill()
    assert report(harness)["reason"] == "store_failed"


@pytest.mark.parametrize("groups", [[full()], [full(), sliding(32)]], ids=["full", "hybrid"])
def test_one_engine_retains_a_prefix_and_another_releases_it(make_harness, store, groups):
    first, second = make_harness(*groups), make_harness(*groups, settings={"max_retention": 60})
    retain = hints(("retain", {"lease_id": "chat", "ttl_s": 600}))
    assert report(first, params=retain)["retained_seconds"] == {"chat": 600}
    assert eventually(lambda: retained_blocks(store) == kv_objects(store) > 0)
    assert report(second, params=retain)["retained_seconds"] == {"chat": 60}
    # A name belongs to its salt.
    report(second, [1, 2], hints(("invalidate", {"lease_id": "chat"})), cache_salt="other")
    report(second, [1, 2], hints(("release", {"lease_id": "chat"})))
    assert eventually(lambda: retained_blocks(store, records=0) == 0)
    assert second.serve(PROMPT) == 128
    report(second, params=retain)
    report(second, [1, 2], hints(("invalidate", {"lease_id": "chat"})))
    assert eventually(lambda: kv_objects(store) == 0)


def test_vllms_own_envelope_is_followed(make_harness, store):
    action = {"action_id": "1", "action_type": "cpu.retain", "action_version": "1.0"}
    if importlib.util.find_spec("vllm.v1.kv_hints"):
        from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

        other = KvHintAction("2", "other.action", "1", {"any": 1})
        actions = [KvHintAction(**action, payload={}), other]
        fields = {"kv_hints": KvHintsEnvelope("0.1", "message", actions), "session_id": "chat"}
    else:
        envelope = {"protocol_version": "0.1", "message_id": "message"}
        actions = [{**action, "payload": {"lease_id": "chat"}}]
        fields = {"params": {"kv_hints": {**envelope, "actions": actions}}}
    assert report(make_harness(), **fields)["retained_seconds"] == {"chat": 300}
    assert eventually(lambda: retained_blocks(store) == 16)


def test_a_request_with_a_mistake_saves_nothing_and_is_told_so(make_harness, store):
    harness = make_harness()
    mistakes = [
        ({"skip_saev": True}, "did you mean 'skip_save'"),
        ({"Skip-Save": True}, "did you mean 'skip_save'"),
        ({"skip_store": True}, "did you mean"),
        ({"kv_hint": {}}, "did you mean 'kv_hints'"),
        ({"tiffin": {"skip_save": True}}, "takes only"),
        (dict.fromkeys(map(str, range(100))), "keys"),
        ({"kv_hints": "retain"}, "not valid"),
        (hints(("invalidat", {"scope": "request"})), "cpu.invalidate"),
        (hints(("invalidate", {"scop": "request"})), "scop"),
        (hints(("retain", {"ttl_s": 5})), "lease_id"),
        (hints(("retain", {"lease_id": "\ud800"})), "not valid"),
        (hints(("retain", {"lease_id": "chat", "ttl_s": True})), "ttl_s"),
        (hints(("retain", {"lease_id": "chat", "ttl_s": -1})), "ttl_s"),
    ]
    for params, message in mistakes:
        assert message in report(harness, params=params)["error"]
    assert "error" not in report(harness, params=hints(("invalidate", {"scope": "request"})))
    assert kv_objects(store) == 0
    others = {"remote_engine_id": None, "do_remote_prefill": False, "lmcache.ttl": 1}
    assert report(harness, params=others)["saved_tokens"] == 128


def test_forgetting_a_salt_leaves_the_other_requests_blocks(make_harness, store):
    harness = make_harness()
    salts = ("customer", 17, None)  # Only the HTTP server checks the type.
    for salt in salts:
        harness.add(PROMPT, cache_salt=salt)
    harness.run()
    assert store.forget("customer") == 16
    assert [harness.serve(PROMPT, cache_salt=salt) for salt in salts] == [0, 128, 128]


def test_the_log_names_the_node_and_a_size_that_it_does_not_have(make_harness, node):
    with (
        mock.patch.object(_log.log, "info") as info,
        mock.patch.object(_log.log, "warning") as warning,
        mock.patch.dict(_log.rate_limited._last_logged, clear=True),
    ):
        harness = make_harness(settings={"memory": "1TiB"})
        harness.serve(PROMPT)
        node.kill()
        harness.serve(PROMPT)
        node.start()
        assert eventually(lambda: harness.serve(PROMPT) == 128)
    lines = [call.args[0] % call.args[1:] for call in info.call_args_list + warning.call_args_list]
    for text in (f"uses the node at {node.address}", "`memory` is not applied", "answers again"):
        assert text in "\n".join(lines)
