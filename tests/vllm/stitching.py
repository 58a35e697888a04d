"""Checks a real engine's documents against Transformers alone, which rotates nothing for it."""

import torch
import transformers

from errands import errand, has_report, report_of
from processes import eventually
from tiny_models import tokens


def prompt(count, seed=0):
    return tokens(count, seed)[0].tolist()


def greedy(model, ids, new_tokens=8, cache=None):
    given = torch.tensor([ids])
    settings = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None}
    mask = torch.ones_like(given)
    answer = model.generate(given, attention_mask=mask, past_key_values=cache, **settings)
    return answer[0, len(ids) :].tolist()


@torch.no_grad()
def stitched_cache(model, preamble, documents, length):
    """Attention sees only distances, so each document can be computed where it is to lie."""
    joined, shift = transformers.DynamicCache(), 0
    for document in documents:
        ids, own = torch.tensor([preamble + document]), transformers.DynamicCache()
        model(ids, position_ids=shift + torch.arange(ids.shape[1])[None], past_key_values=own)
        kept = slice(len(preamble) if shift else 0, length - shift)
        for number, layer in enumerate(own.layers):
            joined.update(layer.keys[:, :, kept], layer.values[:, :, kept], number)
        shift += len(document)
    return joined


def ask(engine, store, preamble, documents, question, /, **wishes):
    """The answer, the prompt and the report."""
    ids, params = errand(preamble, documents, question, **wishes)
    ((answer, _),) = engine.generate([ids], 1 if "store" in wishes else 8, **params)
    # An offline engine hears of a save's end only while it steps.
    assert eventually(lambda: has_report(store, params) or not engine.generate([[2]], 1))
    return answer, ids, report_of(store, params)


def check_documents(engine, store, model):
    preamble, question = prompt(21, 50), prompt(9, 51)
    a, b, c = prompt(37, 52), prompt(50, 53), prompt(13, 54)
    stored = [ask(engine, store, preamble, [one], [], store=True)[2] for one in (a, b, c)]
    assert [report["fallback"] for report in stored] == [None] * 3

    answer, ids, report = ask(engine, store, preamble, [b], question, mode="fast")
    assert (answer, report["mode"], report["reused_tokens"]) == (greedy(model, ids), "fast", 71)

    def check_moved(mode, reused):
        answer, ids, report = ask(engine, store, preamble, [c, b, a], question, mode=mode)
        assert (report["mode"], report["document_tokens"]) == (mode, reused)
        cache = stitched_cache(model, preamble, [c, b, a], 21 + sum(reused))
        assert answer == greedy(model, ids, cache=cache) != greedy(model, ids)
        return ids

    check_moved("repair", [13, 50, 7])
    ids = check_moved("fast", [13, 50, 37])
    # All that it may find are the exact blocks that storing `c` left.
    assert engine.generate([ids]) == [(greedy(model, ids), 32)]
    answer, _, report = ask(engine, store, preamble, [c, b, a], question, mode="repair", share=1)
    assert (answer, report["mode"]) == (greedy(model, ids), "repair")

    assert store.namespace(stored[0]["namespace"]).remove(stored[0]["keys"][-1])
    check_moved("fast", [13, 50, 0])
