"""Tests a real engine as deployed, with an EAGLE draft model, sleep and a `MultiConnector`."""

import copy
import tempfile

import pytest
import safetensors.torch
import torch

from engines import ON_GPU, engine, transfer_config
from preemption import PREEMPTING, check_preemption
from processes import Node
from pull_connector import beside_pull_connector
from stitching import greedy, prompt

pytestmark = pytest.mark.timeout(900)


def save_eagle_head(model, folder):
    """The head's only layer is the model's first, so its proposals depend on its own KV."""
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = 1
    config.save_pretrained(folder)
    weights = {
        f"layers.0.{name}": tensor
        for name, tensor in model.model.layers[0].state_dict().items()
        if not name.startswith("input_layernorm")
    }
    size, generator = config.hidden_size, torch.Generator().manual_seed(0)
    weights["fc.weight"] = torch.randn(size, 2 * size, generator=generator) / size**0.5
    safetensors.torch.save_file(weights, folder / "model.safetensors")


@pytest.fixture(scope="module")
def node():
    with (
        tempfile.TemporaryDirectory(prefix="tiffin-test-") as folder,
        Node(f"{folder}/socket", "--memory", "64MiB") as running,
    ):
        yield running


@pytest.fixture(scope="module")
def tested(llama, node, tmp_path_factory):
    head = tmp_path_factory.mktemp("eagle")
    save_eagle_head(llama[0], head)
    with engine(
        llama[1],
        {},
        kv_transfer_config=beside_pull_connector(
            transfer_config(address=node.address, timeout=60, lookup_timeout=60)
        ),
        speculative_config={"method": "eagle", "model": str(head), "num_speculative_tokens": 2},
        async_scheduling=True,
        enable_sleep_mode=ON_GPU,
        num_gpu_blocks_override=33,
        **PREEMPTING,
    ) as running:
        yield running


def sleep_and_wake(tested, **options):
    tested.call("sleep", **options)
    tested.call("wake_up")


@pytest.mark.every_version
def test_a_draft_model_proposes_the_same_tokens_after_a_sleep(tested, llama):
    ids = prompt(100, 11)
    expected = greedy(llama[0], ids)
    tested.call("take_drafts")
    assert tested.generate([ids]) == [(expected, 0)]
    computed = tested.call("take_drafts")
    sleep_and_wake(tested, reset_connector=False)
    assert tested.generate([ids]) == [(expected, 96)]
    assert tested.call("take_drafts") == computed != []
    # The draft model's KV for a block depends on the token after it.
    other = [*ids[:96], ids[96] ^ 1, *ids[97:]]
    assert tested.generate([other]) == [(greedy(llama[0], other), 80)]


@pytest.mark.every_version
def test_a_sleep_keeps_the_models_blocks_and_a_reset_of_the_connector_drops_them(tested, llama):
    ids = prompt(100, 12)
    expected = greedy(llama[0], ids, 1)
    # The engine stops stepping after the answer, before its save is reported as ended.
    assert tested.generate([ids], 1) == [(expected, 0)]
    sleep_and_wake(tested)
    assert tested.generate([ids], 1) == [(expected, 96)]
    assert tested.call("reset", reset_connector=True)
    assert tested.generate([ids], 1) == [(expected, 0)]
    sleep_and_wake(tested, reset_connector=False)
    assert tested.generate([ids], 1) == [(expected, 96)]


@pytest.mark.every_version
def test_a_handoff_goes_through_the_other_connector(tested, llama):
    ids = prompt(100, 13)
    tested.generate([ids[:40]], 1)
    sleep_and_wake(tested, reset_connector=False)
    before = tested.call("counter", "vllm:tiffin_hit_tokens")
    handoff = tested.call("prefill", ids)
    assert (handoff["do_remote_prefill"], handoff["tiffin_tokens"]) == (True, 96)
    assert tested.call("counter", "vllm:tiffin_hit_tokens") == before + 32
    ((answer, _),) = tested.generate([ids], **handoff)
    assert answer == greedy(llama[0], ids)
    assert tested.call("counter", "vllm:tiffin_hit_tokens") == before + 32


def test_concurrent_requests_with_preemption(tested, llama):
    check_preemption(tested, llama[0], 40)
