"""Tests the connector inside vLLM's `MultiConnector`, beside one that behaves like NIXL's."""

from functools import partial
from unittest import mock

import pytest

from pull_connector import beside_pull_connector

PROMPT = range(1, 134)

pytestmark = pytest.mark.every_version


@pytest.mark.parametrize("tiffin_first", [True, False])
def test_a_handoff_is_left_to_the_other_connector(make_harness, store, block_calls, tiffin_first):
    harness = make_harness(
        enclose=partial(beside_pull_connector, tiffin_first=tiffin_first),
        settings={"handoff_timeout": 600},
    )
    harness.serve(PROMPT[:40])
    gate, prefill = (
        block_calls("save_plan"),
        harness.add(PROMPT, transfer_params={"do_remote_decode": True}),
    )
    harness.run(until=prefill.request.is_finished)
    assert (prefill.reused, prefill.handoff["tiffin_tokens"]) == (32, 128)
    # The store has a shorter prefix, and the rest is late. Neither may hold up the transfer.
    decode = harness.add(PROMPT, 20, transfer_params=prefill.handoff)
    harness.run(until=decode.request.is_finished)
    assert (decode.reused, store.stats()["hits"]) == (132, 2 * 2)
    gate.set()
    harness.run()
    assert (harness.serve([*PROMPT, *[7] * 20]), harness.free_blocks) == (144, 63)


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_the_enclosing_failure_policy_is_kept_with_a_warning(make_harness, policy):
    with mock.patch("tiffin.vllm._connector.log") as log:
        harness = make_harness(enclose=partial(beside_pull_connector, policy=policy))
    assert harness.config.kv_transfer_config.kv_load_failure_policy == policy
    assert ("will fail its request" in str(log.warning.call_args)) == (policy == "fail")
