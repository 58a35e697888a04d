"""Tests pretrained models, with a prefix that another process stored."""

import itertools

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


@pytest.mark.timeout(900)
def test_repair_finds_the_document_that_is_asked_about_and_in_full_equals_a_prefill(store):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    encode = transformers.AutoTokenizer.from_pretrained(SMOL).encode
    cached = tiffin.hf.CachedModel(model, store)
    system = encode("<|im_start|>system\nAnswer from the documents.<|im_end|>\n<|im_start|>user\n")
    pets = {"Marta": "parrot", "Henrik": "tortoise", "Priya": "hamster", "Oscar": "goldfish"}
    documents = [
        encode(f"{name} lives by the river and works at the mill. {name} keeps a {pet}.\n\n")
        for name, pet in pets.items()
    ]
    for document in documents:
        cached.add_document(document, system)
    settings = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    for asked in (1, 2, 3):
        question = f"Which pet does {list(pets)[asked]} keep?<|im_end|>\n<|im_start|>assistant\n"
        prompt = torch.tensor([[*system, *itertools.chain(*documents), *encode(question)]])
        cached.generate(prompt, "repair", share=0.45, **settings)
        reused = [document.reused_tokens for document in cached.last.documents]
        assert reused.index(min(reused)) == asked
    whole = cached.generate(prompt, "repair", share=1, **settings).logits
    torch.testing.assert_close(whole, model.generate(prompt, **settings).logits, atol=1e-3, rtol=0)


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
