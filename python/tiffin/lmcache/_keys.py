"""Derives store keys from LMCache's object keys."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from lmcache.v1.distributed.api import ObjectKey, ObjectKeyIdentity

import tiffin

T = TypeVar("T")

_COVERED = {"cache_salt", "chunk_hash", "kv_rank", "model_name", "object_group_id"}


def check_coverage() -> None:
    """Reject unknown key fields, since omitting one would let different objects share a key."""
    if others := {field.name for field in dataclasses.fields(ObjectKeyIdentity)} - _COVERED:
        raise tiffin.InvalidArgument(
            f"this LMCache's keys have fields that Tiffin does not cover, {sorted(others)}; "
            "install LMCache 0.5.7, or a later Tiffin"
        )


def names_of(keys: Iterable[ObjectKey]) -> list[str]:
    return [_name_of(key.identity) for key in keys]


def map_by_salt(keys: Sequence[ObjectKey], run: Callable[[str, list[int]], Sequence[T]]) -> list[T]:
    """Each salt has a namespace, so `run` is called for each, with the indices of its keys."""
    groups: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key.cache_salt, []).append(index)
    results: dict[int, T] = {}
    for salt, indices in groups.items():
        results.update(zip(indices, run(salt, indices), strict=True))
    return [results[index] for index in range(len(keys))]


def _name_of(key: ObjectKeyIdentity) -> str:
    model, salt = key.model_name, key.cache_salt
    text = f"{len(model)}:{model}{len(salt)}:{salt}{key.kv_rank}:{key.object_group_id}:"
    return hashlib.sha256(text.encode(errors="surrogatepass") + key.chunk_hash).hexdigest()[:32]
