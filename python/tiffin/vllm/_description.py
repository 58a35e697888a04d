"""Describes everything that engines must agree on to share KV, and names their namespace by it.

The namespace is a digest of the description, so two namespaces differ only in what their
descriptions show. `tiffin namespaces --diff` reads those from the store.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tiffin import kv
from tiffin.vllm._cache_layout import BACK_END_PREFIX, CANONICAL_TOKENS
from tiffin.vllm._messages import VERSION_PROPERTY, ModelState, TransferSetup

DESCRIPTION_KEY = "tiffin-description"
_MAX_VALUE_CHARACTERS = 600


def describe_layout(setup: TransferSetup, version: str) -> dict[str, str]:
    described = {"stored form": "canonical", "layout digest": setup.layout.digest.hex()}
    if setup.canonical_refusal:
        described["stored form"] = f"as laid out, because {setup.canonical_refusal}"
        # Another version may pack the same spec in another way.
        described[VERSION_PROPERTY] = version
    for number, group in enumerate(setup.layout.groups):
        described |= {
            f"cache group {number}: {name}": text for name, text in _fields(group).items()
        }
    return described


def describe_models(models: Sequence[ModelState]) -> dict[str, str]:
    values: dict[str, set[str]] = defaultdict(set)
    for model in models:
        for name, value in model.properties:
            values[name].add(value)
    return {name: "; ".join(sorted(each)) for name, each in values.items()}


def digest_of_weight_sums(models: Sequence[ModelState]) -> str:
    totals: dict[str, int] = defaultdict(int)
    for layer, _, total in frozenset().union(*(model.weight_sums for model in models)):
        totals[layer] += total
    return digest_of(sorted(totals.items()))


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def summarize_shape(layout: kv.Layout) -> str:
    """A short text for `tiffin namespaces`."""
    layers = len({layer for group in layout.groups for layer in group.name.split()})
    pages = (f"{group.dtype} {list(group.page_shape)} x {group.shards}" for group in layout.groups)
    return f"{layers} layers, {' and '.join(dict.fromkeys(pages))}"


def encode(model_name: str, shape: str, description: Mapping[str, str]) -> bytes:
    """The value of `DESCRIPTION_KEY`. A long text ends in its digest, so that it still differs."""
    shortened = {
        name: text
        if len(text) <= _MAX_VALUE_CHARACTERS
        else f"{text[:_MAX_VALUE_CHARACTERS]}... {digest_of(text)}"
        for name, text in description.items()
    }
    return json.dumps(
        {"model": model_name, "shape": shape, "properties": shortened}, sort_keys=True
    ).encode()


def explain_sharing(
    setup: TransferSetup, description: Mapping[str, str], ranks_refusal: str
) -> str:
    """Say which engines share. `ranks_refusal` is why the weights' identity depends on ranks."""
    form = setup.canonical_refusal
    own_back_end = any(BACK_END_PREFIX in group.page_format for group in setup.layout.groups)
    is_one_version = VERSION_PROPERTY in description
    refusals = {
        "tensor-parallel size": ranks_refusal,
        "pipeline-parallel size": form or ranks_refusal,
        "page layout": form,
        "block size": form,
        "attention back end": form or own_back_end * "this back end is not a standard one",
        "vLLM version": form
        or is_one_version * "this model's code is not known to compute the same in others",
    }
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in refusals.items():
        by_reason[reason].append(name)
    text = "It shares with engines that have the same weights and settings"
    if free := by_reason.pop("", None):
        text += f", with any {_listed(free, 'or')}"
        text += f" (blocks must be a multiple of {CANONICAL_TOKENS} tokens)" * (not form)
    for reason, names in by_reason.items():
        text += f". They need the same {_listed(names, 'and')}, because {reason}"
    return text


def _listed(names: Sequence[str], word: str) -> str:
    return f"{', '.join(names[:-1])} {word} {names[-1]}" if len(names) > 1 else names[0]


def _fields(group: kv.Group) -> dict[str, str]:
    names = group.name.split()
    return {
        "layers": f"{len(names)}, from {names[0]} to {names[-1]}",
        "attention": f"{group.attention.name.lower()} {group.window or ''}".strip(),
        "dtype": group.dtype,
        "content": group.page_format,
        "block tokens": str(group.block_tokens),
        "page shape": str(list(group.page_shape)),
        "shards": str(group.shards),
        "pipeline stage": str(group.stage),
    }
