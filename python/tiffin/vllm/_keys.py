"""All about a request that shapes its KV, as a `kv.Prompt`."""

import hashlib
import json
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tiffin import kv
from tiffin.vllm._engine import Engine
from tiffin.vllm._files import AdapterFiles, adapter_files
from tiffin.vllm._internals.media import MediaNamer
from tiffin.vllm._internals.requests import depends_on_later_input
from tiffin.vllm._log import warn


@dataclass(frozen=True)
class Adapter:
    """The adapter that a request is expected to run with."""

    digest: str
    files: AdapterFiles | None  # What was in its folder when the keys were made.

    @property
    def is_in_files(self) -> bool:
        return self.files is not None and self.files.digest == self.digest

    def is_sure(self) -> bool:
        """vLLM may evict it at any step, and then loads whatever its folder has."""
        return self.files is None or (self.is_in_files and self.files.are_unchanged())


class Keys:
    """A request's block keys, which grow with it up to `limit` tokens. For one thread at a time.

    A draft model's KV for a token depends on the `lookahead` tokens after it. So the chain runs
    that many tokens ahead, and the tokens that it skips at the start are in its salt.
    """

    def __init__(
        self, prompt: kv.Prompt, limit: int, lookahead: int, adapter: Adapter | None
    ) -> None:
        self.limit = limit
        self.adapter = adapter
        self._prompt = prompt
        self._lookahead = lookahead

    @property
    def adapter_digest(self) -> str | None:
        return None if self.adapter is None else self.adapter.digest

    def prompt(self, request: Any) -> kv.Prompt:
        stop = min(request.num_tokens, self.limit + self._lookahead)
        if more := request.all_token_ids[len(self._prompt) + self._lookahead : stop]:
            self._prompt = self._prompt.extended(more)
        return self._prompt


class KeyMaker:
    """For any number of threads."""

    def __init__(self, engine: Engine, layout: kv.Layout) -> None:
        self._layout = layout
        self._lookahead = engine.lookahead
        self._media = MediaNamer(engine.media_refusal)

    def keys_of(self, request: Any, loaded: Mapping[int, str | None], salt: str) -> Keys | None:
        """None for a request that must go without the store. May read an adapter's files.

        `loaded` has the digests of the adapters that the workers hold.
        """
        try:
            return self._keys_of(request, loaded, salt)
        except (ValueError, TypeError) as error:
            warn("keys", "a request skips the store: %r", error)
            return None

    def _keys_of(self, request: Any, loaded: Mapping[int, str | None], salt: str) -> Keys | None:
        tokens, ahead = request.all_token_ids[:], self._lookahead
        if depends_on_later_input(request) or len(tokens) <= ahead:
            return None
        lora, adapter = request.lora_request, None
        if lora is not None and (adapter := _expected_adapter(lora, loaded)) is None:
            return None
        items, end = self._embeddings(request), sys.maxsize
        for item in sorted(request.mm_features, key=lambda item: item.mm_position.offset):
            if (name := self._media.name_of(item)) is None:
                end = item.mm_position.offset
                break
            items.append((name, item.mm_position.offset, item.mm_position.length))
        if end <= ahead:
            return None
        prompt = kv.Prompt(
            self._layout,
            tokens[ahead:end],
            adapter=None if adapter is None else adapter.digest,
            salt=json.dumps([request.cache_salt or "", salt, tokens[:ahead]]),
            media=[
                kv.Media(json.dumps([name, offset]), max(0, offset - ahead), max(1, length))
                for name, offset, length in items
                if offset < end
            ],
        )
        return Keys(prompt, end - ahead, ahead, adapter)

    def _embeddings(self, request: Any) -> list[tuple[str, int, int]]:
        """In stretches that no block's end divides, so that a shared start is a hit."""
        if request.prompt_embeds is None:
            return []
        stretch = math.gcd(*(group.block_tokens for group in self._layout.groups))
        rows = request.prompt_embeds.detach().cpu().contiguous()
        raw, from_ids = rows.view(torch.uint8).numpy(), request.prompt_is_token_ids or []
        items = []
        for start in range(0, len(rows), stretch):
            digest = hashlib.sha256(raw[start : start + stretch].data)
            digest.update(repr((rows.dtype, from_ids[start : start + stretch])).encode())
            items.append(
                (f"embeddings {digest.hexdigest()}", start, min(stretch, len(rows) - start))
            )
        return items


def _expected_adapter(lora: Any, loaded: Mapping[int, str | None]) -> Adapter | None:
    """vLLM reads an adapter's files only if it lacks the id, or if the request tells it to."""
    files = adapter_files(lora.lora_path, lora.is_3d_lora_weight)
    if lora.load_inplace or lora.lora_int_id not in loaded:
        return None if files is None else Adapter(files.digest, files)
    if (digest := loaded[lora.lora_int_id]) is None:
        warn("unknown", "the adapter %r cannot be identified, and skips the store", lora.lora_name)
        return None
    adapter = Adapter(digest, files)
    if files is not None and not adapter.is_in_files:
        warn(
            "replaced",
            "the adapter %r differs from its files, so no KV is loaded for it; load it again",
            lora.lora_name,
        )
    return adapter
