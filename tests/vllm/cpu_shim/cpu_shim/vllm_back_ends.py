"""Lets two of vLLM's own attention back ends run on a CPU, with their own code for the pages."""

import torch
from torch.nn.attention import flex_attention


def _write_to_cache(key, value, key_cache, value_cache, slots, *quantisation):
    """Replaces the CUDA kernel that fills two given views of [blocks, tokens, heads, size]."""
    size, live = key_cache.shape[1], (slots >= 0).nonzero()[:, 0]
    for cache, rows in ((key_cache, key), (value_cache, value)):
        cache[slots[live] // size, slots[live] % size] = rows[live]


def prepare(name):
    if name == "TRITON_ATTN":
        # The kernels run in Triton's interpreter, and choose a tile size by the GPU's generation.
        torch.cuda.get_device_capability = lambda device=None: (9, 0)
    elif name == "FLEX_ATTENTION":
        from vllm.v1.attention.backends import flex_attention as back_end

        torch.ops._C_cache_ops.reshape_and_cache_flash = _write_to_cache
        back_end.flex_attention_compiled = flex_attention.flex_attention
        back_end.create_block_mask_compiled = flex_attention.create_block_mask
    else:
        raise ValueError(f"{name} cannot run on a CPU")
