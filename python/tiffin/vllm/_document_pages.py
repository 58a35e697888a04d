"""A rank's cache as single tokens, so that a document can be put anywhere in it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

import tiffin
from tiffin import kv
from tiffin.errors import InvalidArgument
from tiffin.vllm._geometry import Position, share_of
from tiffin.vllm._messages import DocumentMove
from tiffin.vllm._rotaries import calling_model, is_latent, rotaries_of

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class OwnDocuments:
    """Raises `InvalidArgument` for an engine whose KV cannot be moved, with the reason."""

    def __init__(
        self,
        config: Any,
        cache_config: Any,
        tensors: Mapping[str, torch.Tensor],
        position: Position,
    ) -> None:
        _check_engine(config, cache_config)
        members = [
            (source, group, name, spec)
            for source, group in enumerate(cache_config.kv_cache_groups)
            for name, spec in group.kv_cache_specs.items()
        ]
        own = {name: tensors[name] for _, _, name, _ in members}
        for _, _, name, spec in members:
            _check_spec(spec, own[name])
        rotaries = _examine_model(config, own)
        # For each page table: vLLM's group, and how many of the kernel's pages make up a block.
        self._tables: list[tuple[int, int]] = []
        described, shares = [], []
        for source, group, name, spec in members:
            table = (source, group.block_size // own[name].shape[2])
            if table not in self._tables:
                self._tables.append(table)
            described.append(kv.TokenTensor(own[name], rotaries[name], self._tables.index(table)))
            shares.append(share_of(spec, group, config, cache_config, position)[0])
        # The namespace names the weights, which a worker does not know.
        self.pages = kv.DocumentPages("vllm", described, f"stage {position.stage} heads {shares}")
        self.rotates = any(rotary is not None for rotary in rotaries.values())
        self._token_bytes = sum(tensor[0, :, 0].nbytes for tensor in own.values())

    def load(self, move: DocumentMove, after: object, store: tiffin.Store) -> kv.Moved:
        filled = kv.Cache(store).load_documents(
            move.placed,
            self.pages,
            self._tables_of(move),
            start=move.start,
            stop=move.stop,
            after=after,
        )
        return self._outcome(move, all(filled))

    def save(self, move: DocumentMove, after: object, store: tiffin.Store) -> kv.Moved:
        cache, tables = kv.Cache(store), self._tables_of(move)
        saved = (
            cache.save_document(document, self.pages, tables, after=after)
            for document, _ in move.placed
        )
        return self._outcome(move, all(saved))

    def _tables_of(self, move: DocumentMove) -> list[Any]:
        return [
            (np.asarray(move.blocks[source], np.int64)[:, None] * ways + np.arange(ways)).ravel()
            for source, ways in self._tables
        ]

    def _outcome(self, move: DocumentMove, ok: bool) -> kv.Moved:
        if not ok:
            return kv.Moved([block for table in move.blocks for block in table], 0)
        return kv.Moved([], (move.stop - move.start) * self._token_bytes)


def _check_engine(config: Any, cache_config: Any) -> None:
    groups = cache_config.kv_cache_groups
    if config.model_config.uses_mrope:
        raise InvalidArgument("the model's rotary embedding is multimodal")
    if config.parallel_config.decode_context_parallel_size > 1:
        raise InvalidArgument("context parallelism is on")
    if config.num_hash_lookahead_tokens:
        raise InvalidArgument("a draft model's KV looks ahead, past a document's end")
    managers = {group.manager_cls.__name__ for group in groups} - {"FullAttentionManager"}
    if managers and managers <= {"SlidingWindowManager", "ChunkedLocalAttentionManager"}:
        raise InvalidArgument(
            "vLLM frees the KV that leaves a window; give it --disable-hybrid-kv-cache-manager"
        )
    if managers or len(cache_config.prefix_cacheable_group_ids) != len(groups):
        raise InvalidArgument("the model has recurrent state, or another cache that is not KV")


def _check_spec(spec: Any, tensor: torch.Tensor) -> None:
    if spec.cache_role is not None or spec.tokens_per_state != 1:
        raise InvalidArgument("the model's attention is sparse or compressed")
    if spec.kv_quant_mode or spec.dtype not in _DTYPES or tensor.dtype != spec.dtype:
        raise InvalidArgument("the KV cache is quantised")
    if (tensor.shape[1], tensor.shape[3]) != (spec.num_kv_heads, spec.head_size + spec.head_size_v):
        raise InvalidArgument("the attention back end packs its pages in a way of its own")


def _examine_model(config: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, kv.Rotary | None]:
    try:
        layers = {name: config.compilation_config.static_forward_context[name] for name in tensors}
        device = next(iter(tensors.values())).device
        rotaries = rotaries_of(calling_model(), layers, config.model_config, device)
        for name, layer in layers.items():
            _check_page(layer, tensors[name])
    except InvalidArgument:
        raise
    except Exception as error:  # It is the model's own code, which must not stop the engine here.
        raise InvalidArgument(
            f"the model's attention could not be tried: {error!r:.200}"
        ) from error
    return rotaries


@torch.inference_mode()
def _check_page(layer: Any, tensor: torch.Tensor) -> None:
    """Some back ends fill a page in another order than its shape says, so have one filled.

    The first page is vLLM's null block, which holds no request's KV.
    """
    _, heads, tokens, width = tensor.shape
    rows = torch.randn(tokens, heads, width, generator=torch.Generator().manual_seed(0)).to(tensor)
    split = layer.kv_lora_rank if is_latent(layer) else layer.head_size
    first, second = rows[..., :split].contiguous(), rows[..., split:].contiguous()
    slots, before = torch.arange(tokens, device=tensor.device), tensor[0].clone()
    try:
        if is_latent(layer):
            layer.impl.do_kv_cache_update(
                first[:, 0], second, layer.kv_cache, slots, layer.kv_cache_dtype, layer._k_scale
            )
        else:
            layer.impl.do_kv_cache_update(layer, first, second, layer.kv_cache, slots)
        if not torch.equal(tensor[0], rows.transpose(0, 1)):
            raise InvalidArgument("the attention back end orders its pages in a way of its own")
    finally:
        tensor[0].copy_(before)
