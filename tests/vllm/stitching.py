"""Checks a real engine's documents against plain Transformers, which never re-applies RoPE."""

import torch
import transformers

from document_requests import document_prompt, has_report, report_of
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
    """Attention depends only on distances, so each document is computed at its final position."""
    joined, shift = transformers.DynamicCache(), 0
    for document in documents:
        ids, own = torch.tensor([preamble + document]), transformers.DynamicCache()
        model(ids, position_ids=shift + torch.arange(ids.shape[1])[None], past_key_values=own)
        kept = slice(len(preamble) if shift else 0, length - shift)
        for number, layer in enumerate(own.layers):
            joined.update(layer.keys[:, :, kept], layer.values[:, :, kept], number)
        shift += len(document)
    return joined


def serve_documents(engine, store, preamble, documents, question, /, **transfer_params):
    """Returns the answer, the prompt and the report."""
    ids, params = document_prompt(preamble, documents, question, **transfer_params)
    ((answer, _),) = engine.generate([ids], 1 if "store" in transfer_params else 8, **params)
    # An offline engine learns that a save has ended only while it steps.
    assert eventually(lambda: has_report(store, params) or not engine.generate([[2]], 1))
    return answer, ids, report_of(store, params)


def check_documents(engine, store, model):
    preamble, question = prompt(21, 50), prompt(9, 51)
    a, b, c = prompt(37, 52), prompt(50, 53), prompt(13, 54)
    stored = [
        serve_documents(engine, store, preamble, [one], [], store=True)[2] for one in (a, b, c)
    ]
    assert [report["fallback"] for report in stored] == [None] * 3

    answer, ids, report = serve_documents(engine, store, preamble, [b], question, mode="fast")
    assert (answer, report["mode"], report["reused_tokens"]) == (greedy(model, ids), "fast", 71)

    def check_moved(mode, reused):
        answer, ids, report = serve_documents(
            engine, store, preamble, [c, b, a], question, mode=mode
        )
        assert (report["mode"], report["document_tokens"]) == (mode, reused)
        cache = stitched_cache(model, preamble, [c, b, a], 21 + sum(reused))
        assert answer == greedy(model, ids, cache=cache) != greedy(model, ids)
        return ids

    check_moved("repair", [13, 50, 7])
    ids = check_moved("fast", [13, 50, 37])
    # An exact request may hit only the exact blocks that storing `c` left.
    assert engine.generate([ids]) == [(greedy(model, ids), 32)]
    answer, _, report = serve_documents(
        engine, store, preamble, [c, b, a], question, mode="repair", share=1
    )
    assert (answer, report["mode"]) == (greedy(model, ids), "repair")

    assert store.namespace(stored[0]["namespace"]).remove(stored[0]["keys"][-1])
    check_moved("fast", [13, 50, 0])
