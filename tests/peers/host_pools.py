"""Builds SGLang's real host pools in unpinned memory, with CPU tensors in place of a GPU's."""

import dataclasses

import torch
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.memory_pool_host import DeepSeekV4PagedHostPool
from sglang.srt.mem_cache.pool_host.base import host_memory_budget_scope
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

PAGE, PAGES, LAYERS = 4, 24, 3
_SLOTS = PAGE * PAGES
_CPU = torch.device("cpu")
_SIZES = {"host_to_device_ratio": 1, "host_size": 0, "pin_memory": False}
_KV_SIZES = {
    **_SIZES,
    "page_size": PAGE,
    "device_capacity_tokens": PAGE,
    "host_token_capacity": _SLOTS,
    "start_layer": 0,
    "end_layer": LAYERS,
    "io_backend": "direct",
}
_CONFIG = HiCacheStorageConfig(
    tp_rank=0,
    tp_size=1,
    pp_rank=0,
    pp_size=1,
    attn_cp_rank=0,
    attn_cp_size=1,
    is_mla_model=False,
    enable_storage_metrics=True,
    is_page_first_layout=True,
    model_name="tiny",
)


def config_with(extra_config, **changes):
    return dataclasses.replace(_CONFIG, extra_config=extra_config, **changes)


def _built(kind, *arguments, **options):
    # By default SGLang requires 10 GiB of host memory to stay free.
    with host_memory_budget_scope(1 << 30):
        return kind(*arguments, **options)


def _layers(*shape, dtype):
    return tuple(torch.zeros(shape, dtype=dtype) for _ in range(LAYERS))


def _addresses(tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], dtype=torch.uint64)


def mha(layout="page_first", dtype=torch.bfloat16, heads=2, width=16):
    k, v = (_layers(PAGE, heads, width, dtype=dtype) for _ in "kv")
    buffers = info.KVBuffers(
        k=k,
        v=v,
        k_data_ptrs=_addresses(k),
        v_data_ptrs=_addresses(v),
        layout=info.KVBufferLayout.NHD,
    )
    device_side = info.MHABufferInfo(
        buffers=buffers,
        page_size=PAGE,
        head_num=heads,
        head_dim=width,
        v_head_dim=width,
        dtype=dtype,
        device=_CPU,
    )
    return _built(MHATokenToKVPoolHost, device_side, layout=layout, **_KV_SIZES)


def mla(layout="page_first"):
    rows = _layers(PAGE, 1, 40, dtype=torch.bfloat16)
    device_side = info.MLABufferInfo(
        buffers=rows,
        data_ptrs=_addresses(rows),
        layer_indices=tuple(range(LAYERS)),
        device_layer_num=LAYERS,
        page_size=PAGE,
        kv_lora_rank=32,
        qk_rope_head_dim=8,
        kv_cache_dim=40,
        dtype=torch.bfloat16,
        device=_CPU,
    )
    options = {"layout": layout, "target_layer_num": LAYERS, **_KV_SIZES}
    return _built(MLATokenToKVPoolHost, device_side, **options)


def indexer(layout="page_first"):
    device_side = info.IndexKeyBufferInfo(
        page_size=PAGE,
        buffers=_layers(1, PAGE * 132, dtype=torch.uint8),
        compress_ratio=1,
        key_layout=info.IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES,
    )
    return _built(
        DSAIndexerPoolHost,
        device_side,
        layer_mapping={layer: layer for layer in range(LAYERS)},
        target_device_layer_num=LAYERS,
        num_host_pages=PAGES,
        transfer_page_size=PAGE,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.bfloat16,
        pin_memory=False,
        io_backend="direct",
    )


def mamba(side_state=False):
    device_side = info.MambaStateBufferInfo(
        temporal=torch.zeros(LAYERS, PAGES, 2, 8),
        conv=(torch.zeros(LAYERS, PAGES, 6, 3, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.zeros(PAGES, 5),) if side_state else (),
    )
    return _built(MambaPoolHost, device_side, device_capacity=PAGES, layout="page_first", **_SIZES)


def compressed(layout="page_first"):
    """One of the pools that hold DeepSeek V4's pages beside its logical pool."""
    buffers = list(_layers(1, 96, dtype=torch.uint8))
    return _built(
        DeepSeekV4PagedHostPool, "c4", buffers, 96, PAGES, PAGE, layout=layout, pin_memory=False
    )


def slots(pool, pages):
    return torch.tensor(
        [page * pool.page_size + at for page in pages for at in range(pool.page_size)]
    )


def contents(pool, pages):
    """The bytes of these pages, as SGLang's own accessor reads them."""
    flat = [pool.get_data_page(page * pool.page_size) for page in pages]
    return [page.contiguous().view(torch.uint8).numpy().tobytes() for page in flat]


def scrambled(pool):
    """Fill every page with random bytes, so that a stray or missing copy is detected."""
    for page in range(PAGES):
        flat = pool.get_dummy_flat_data_page()
        flat.view(torch.uint8).random_(0, 256)
        pool.set_from_flat_data_page(page * pool.page_size, flat)
    return pool


def page_keys(count):
    return [f"{page:064x}" for page in range(count)]
