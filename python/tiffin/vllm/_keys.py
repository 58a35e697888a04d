"""All about a request that shapes its KV, as a `kv.Prompt`."""

import hashlib
import json
import math
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch

from tiffin import kv
from tiffin.vllm import _weights
from tiffin.vllm._engine import Engine
from tiffin.vllm._log import warn

_MAX_ADAPTERS = 4096


@dataclass
class _Adapter:
    signature: _weights.Signature
    digest: str
    replaced: bool = False


class Keys:
    """A request's block keys, which grow with it. For one thread at a time.

    A draft model's KV for a token depends on the `lookahead` tokens after it. So the chain runs
    that many tokens ahead, and the tokens that it skips at the start are in its salt.
    """

    def __init__(self, prompt: kv.Prompt, lookahead: int, adapter: _Adapter | None) -> None:
        self._prompt = prompt
        self._lookahead = lookahead
        self._adapter = adapter

    @property
    def are_current(self) -> bool:
        """False once the request's adapter has been replaced under it."""
        return self._adapter is None or not self._adapter.replaced

    @property
    def adapter_digest(self) -> str | None:
        return None if self._adapter is None else self._adapter.digest

    def prompt(self, request: Any) -> kv.Prompt:
        if more := request.all_token_ids[len(self._prompt) + self._lookahead :]:
            self._prompt = self._prompt.extended(more)
        return self._prompt


class KeyMaker:
    """For any number of threads."""

    def __init__(self, engine: Engine, layout: kv.Layout) -> None:
        self._layout = layout
        self._lookahead = engine.lookahead
        self._media_are_hashed = engine.media_are_hashed
        self._adapters: OrderedDict[tuple[int, str], _Adapter] = OrderedDict()
        self._adapters_lock = threading.Lock()

    def keys_of(self, request: Any) -> Keys | None:
        """None for a request that must go without the store. May read an adapter's files."""
        try:
            return self._keys_of(request)
        except (ValueError, TypeError) as error:
            warn("keys", "a request skips the store: %r", error)
            return None

    def _keys_of(self, request: Any) -> Keys | None:
        tokens = request.all_token_ids[:]
        if request.resumable or len(tokens) <= self._lookahead:
            return None
        if request.mm_features and not self._media_are_hashed:
            warn("media", "requests with media skip the store; set --mm-processor-cache-gb above 0")
            return None
        adapter = None
        if (
            request.lora_request is not None
            and (adapter := self._adapter(request.lora_request)) is None
        ):
            return None
        prompt = kv.Prompt(
            self._layout,
            tokens[self._lookahead :],
            adapter=None if adapter is None else adapter.digest,
            salt=json.dumps([request.cache_salt or "", tokens[: self._lookahead]]),
            media=[
                kv.Media(
                    json.dumps([name, offset]), max(0, offset - self._lookahead), max(1, length)
                )
                for name, offset, length in (*_media(request), *self._embeddings(request))
            ],
        )
        return Keys(prompt, self._lookahead, adapter)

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

    def _adapter(self, lora: Any) -> _Adapter | None:
        """vLLM loads an adapter once for its id, so it may or may not use files that change."""
        name = (lora.lora_int_id, lora.lora_path)
        try:
            path = _weights.locate(lora.lora_path, "adapter_config.json")
            if path is None:
                raise FileNotFoundError(f"{lora.lora_path!r} is not on this host")
            signature = _weights.signature_of(path)
            with self._adapters_lock:
                known = self._adapters.get(name)
                if known is not None and known.signature != signature:
                    known.replaced = True
                if known is not None and not (known.replaced and lora.load_inplace):
                    if known.replaced:
                        raise OSError(
                            f"{lora.lora_path!r} changed; give it a new id, or load_inplace"
                        )
                    self._adapters.move_to_end(name)
                    return known
                adapter = self._adapters[name] = _Adapter(signature, _weights.digest_of(path))
                if len(self._adapters) > _MAX_ADAPTERS:
                    self._adapters.popitem(last=False)
                return adapter
        except OSError as error:
            warn("adapter", "requests for an adapter skip the store: %s", error)
            return None


def _media(request: Any) -> list[tuple[str, int, int]]:
    return [
        (f"{item.modality} {item.identifier}", item.mm_position.offset, item.mm_position.length)
        for item in request.mm_features
    ]
