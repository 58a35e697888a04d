"""Pretrained models, with a prefix that another process stored."""

import pytest
import torch
import transformers

import tiffin
from processes import ROOT, run_python

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (ROOT / "examples" / "handbook.txt").read_text()[:1500]


@pytest.mark.timeout(900)  # The first run downloads the model.
@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_greedy_output_equals_that_without_tiffin(node, name):
    check_reuse(name, saved_at=node.address, loaded_at=node.address)


@pytest.mark.timeout(900)
def test_a_prefix_that_was_saved_on_one_node_is_reused_on_another(cluster):
    cluster.start(3, memory="64MiB")
    check_reuse(SMOL, saved_at=cluster.nodes[0].address, loaded_at=cluster.nodes[1].address)
    assert cluster.stores[0].stats()["sent_bytes"] > 10_000_000


def check_reuse(name, saved_at, loaded_at):
    script = """
        import torch, transformers
        address, name, text = sys.argv[1:]
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        prompt = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
        cached = tiffin.hf.CachedModel(model, tiffin.connect(address))
        cached.generate(**prompt, max_new_tokens=1)
        print(cached.last.stored_tokens)
    """
    stored = int(run_python(script, saved_at, name, TEXT, PYTHONHASHSEED="7"))
    assert stored > 250

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    cached = tiffin.hf.CachedModel(model, tiffin.connect(loaded_at))
    for ending in (" The service was founded in", " A tiffin is"):
        prompt = tokenizer(TEXT + ending, return_tensors="pt")
        settings = {**prompt, "max_new_tokens": 24, "do_sample": False}
        assert torch.equal(cached.generate(**settings), model.generate(**settings))
        assert cached.last.reused_tokens >= stored - 16
