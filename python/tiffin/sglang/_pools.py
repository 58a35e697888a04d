"""Derives keys for the pages of one SGLang host pool, and transfers them, one object a page."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolName, l3_page_span
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

import tiffin
from tiffin._adapter.plugin import Buffers, PluginClient
from tiffin.sglang._model import digest_of

# Each kind of pool has some of these attributes. Together they define a page's byte layout.
_GEOMETRY = (
    "conv_dtype",
    "conv_state_shapes",
    "dcp_rank",
    "dcp_size",
    "dsa_kv_cache_store_fp8",
    "dtype",
    "end_layer",
    "head_dim",
    "head_num",
    "kv_lora_rank",
    "layer_num",
    "layout",
    "num_mamba_layers",
    "page_size",
    "qk_rope_head_dim",
    "start_layer",
    "storage_format_tag",
    "target_layer_num",
    "temporal_dtype",
    "temporal_state_shape",
    "v_head_dim",
)
# A pool raises these for an access method that its layout does not support.
_UNSUPPORTED_ERRORS = (NotImplementedError, ValueError)
_STAGED_PAGES = 16


class Pool:
    """With `in_place`, pages are copied directly, if the pool exposes their addresses.

    Otherwise they are staged through the pool's flat pages, whose bytes may be in another order.
    """

    def __init__(self, host: Any, name: str, config: HiCacheStorageConfig, in_place: bool) -> None:
        self._host = host
        self._name = name
        self._span: int = l3_page_span(host)
        self.is_logical = isinstance(host, LogicalHostPool)
        if not self.is_logical:
            _check_servable(host, name)
        self._pieces = None if self.is_logical or not in_place else self._piece_sizes()
        self.page_bytes = self._flat_bytes() if self._pieces is None else sum(self._pieces)
        geometry = [getattr(host, attribute, None) for attribute in _GEOMETRY]
        hashed = [type(host).__name__, geometry, self._span, self._pieces, self.page_bytes]
        self._prefix = f"{name}/{digest_of([hashed, _shard_of(host, name, config)])}/"

    def names_of(self, keys: Sequence[str]) -> list[str]:
        return [self._prefix + key for key in keys]

    def save(self, client: PluginClient, names: Sequence[str], indices: Any) -> list[bool | None]:
        """As `PluginClient.put`. Raises `InvalidArgument` unless each name has one page."""
        if not self.page_bytes or not names:
            return [False] * len(names)
        indices = self._checked(indices, len(names))
        if self._pieces is not None:
            return client.put(names, self._buffers_at(indices, len(names)))
        outcomes: list[bool | None] = []
        starts = indices[:: self._span].tolist()
        for at in range(0, len(names), _STAGED_PAGES):
            part = slice(at, at + _STAGED_PAGES)
            pages = [self._host.get_data_page(start).contiguous() for start in starts[part]]
            outcomes += client.put(names[part], self.buffers_of(pages))
        return outcomes

    def load(
        self, client: PluginClient, names: Sequence[str], indices: Any, lease: tiffin.Lease | None
    ) -> list[bool]:
        if not self.page_bytes or not names:
            return [True] * len(names)
        indices = self._checked(indices, len(names))
        if self._pieces is not None:
            return client.get(names, self._buffers_at(indices, len(names)), lease)
        loaded: list[bool] = []
        starts = indices[:: self._span].tolist()
        staging = [self._host.get_dummy_flat_data_page() for _ in names[:_STAGED_PAGES]]
        for at in range(0, len(names), _STAGED_PAGES):
            part = slice(at, at + _STAGED_PAGES)
            pages = staging[: len(names[part])]
            loaded += client.get(names[part], self.buffers_of(pages), lease)
            for start, page in itertools.compress(
                zip(starts[part], pages, strict=True), loaded[part]
            ):
                self._host.set_from_flat_data_page(start, page)
        return loaded

    def buffers_of(self, pages: Sequence[Any]) -> Buffers:
        """The caller must keep the flat pages alive."""
        for page in pages:
            is_plain = isinstance(page, torch.Tensor) and page.is_cpu and page.is_contiguous()
            if not is_plain or page.nbytes != self.page_bytes:
                raise tiffin.InvalidArgument(
                    f"a page of the pool {self._name} is a contiguous tensor of {self.page_bytes} "
                    "bytes on the host; give one such for each key"
                )
        return Buffers([page.data_ptr() for page in pages], [self.page_bytes] * len(pages))

    def _checked(self, indices: Any, pages: int) -> Any:
        # The pool converts any index to an address, so a bad one would corrupt the engine's memory.
        span, slots = self._span, self._host.logical_size
        if isinstance(indices, torch.Tensor) and indices.shape == (pages * span,):
            indices = indices.cpu()
            if all(0 <= at <= slots - span and not at % span for at in indices[::span].tolist()):
                return indices
        raise tiffin.InvalidArgument(
            f"the indices are not {pages} pages of the pool {self._name}, which has {slots} slots "
            f"in pages of {span}; give one whole page for each key"
        )

    def _buffers_at(self, indices: Any, pages: int) -> Buffers:
        assert self._pieces is not None
        addresses, sizes = _pieces_at(self._host, indices)
        if sizes != self._pieces * pages:
            raise tiffin.InvalidArgument(
                f"the pages of the pool {self._name} have changed; attach the back end again"
            )
        return Buffers(addresses, sizes, len(self._pieces))

    def _piece_sizes(self) -> list[int] | None:
        with contextlib.suppress(AttributeError, *_UNSUPPORTED_ERRORS):
            return _pieces_at(self._host, torch.arange(self._span, device="cpu"))[1]
        return None

    def _flat_bytes(self) -> int:
        try:
            return int(self._host.get_dummy_flat_data_page().nbytes)
        except _UNSUPPORTED_ERRORS as error:
            raise tiffin.InvalidArgument(
                f"the pool {self._name} cannot hand out its pages: {error}; pass "
                "--hicache-mem-layout page_first, and leave `interface_v1` on"
            ) from error


def _pieces_at(host: Any, indices: Any) -> tuple[list[int], list[int]]:
    addresses, sizes = host.get_page_buffer_meta(indices)
    if addresses and isinstance(addresses[0], list | tuple):  # A payload and its scales.
        addresses = list(itertools.chain.from_iterable(addresses))
        sizes = list(itertools.chain.from_iterable(sizes))
    if 0 in sizes:
        return list(itertools.compress(addresses, sizes)), list(filter(None, sizes))
    return list(addresses), list(sizes)


def _check_servable(host: Any, name: str) -> None:
    if hasattr(host, "owned_storage_pages"):
        reason = "is spread over the ranks page by page; drop --enable-kv-cache-sharding"
    elif getattr(host, "stores_page_envelope", False):
        reason = "shares its memory with other pools; start the engine with this back end selected"
    elif getattr(host, "_is_dummy", False):
        reason = "has no memory on this rank; start the engine with this back end selected"
    else:
        return
    raise tiffin.InvalidArgument(f"Tiffin cannot serve the pool {name}, which {reason}")


def _shard_of(host: Any, name: str, config: HiCacheStorageConfig) -> list[object]:
    """Ranks that hold the same bytes get the same result, since only one of them saves."""
    has_own_heads = name == PoolName.MAMBA or isinstance(host, MHATokenToKVPoolHost)
    is_replicated = config.is_rank_replicated and not has_own_heads
    is_split = config.dcp_size > 1 or config.attn_cp_size > 1
    return [
        None if is_replicated else config.tp_rank,
        None if is_replicated and not is_split else config.tp_size,
        [config.pp_rank, config.pp_size],
        [config.attn_cp_rank, config.attn_cp_size],
        [config.dcp_rank, config.dcp_size, config.logical_page_size],
    ]
