"""Paged attention in plain PyTorch, over a cache of [blocks, heads, tokens, key and value]."""

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder


class Builder(AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):  # Abstract in the base class.
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads,
        head_size,
        scale,
        num_kv_heads,
        alibi_slopes,
        sliding_window,
        *args,
        **kwargs,
    ):
        self.num_heads, self.head_size = num_heads, head_size
        self.scale, self.window = scale, sliding_window

    def do_kv_cache_update(self, layer, key, value, cache, slots):
        size, live = cache.shape[2], (slots >= 0).nonzero()[:, 0]
        cache[slots[live] // size, :, slots[live] % size] = torch.cat([key[live], value[live]], -1)

    def forward(self, layer, query, key, value, cache, meta, output, **kwargs):
        if meta is None:
            return output
        size, starts = cache.shape[2], meta.query_start_loc.tolist()
        for row, total in enumerate(meta.seq_lens[: meta.num_reqs].tolist()):
            start, stop = starts[row], starts[row + 1]
            first, window = total - (stop - start), self.window or total
            asking = torch.arange(first, total)[:, None]
            seen = torch.arange(max(0, first - window + 1), total)
            past = cache[meta.block_table_tensor[row, seen // size], :, seen % size]
            keys, values = past.transpose(0, 1).chunk(2, -1)
            output[start:stop] = torch.nn.functional.scaled_dot_product_attention(
                query[None, start:stop].transpose(1, 2),
                keys[None],
                values[None],
                (seen <= asking) & (seen > asking - window),
                scale=self.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
        return output


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes = (torch.float32, torch.bfloat16, torch.float16)
    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: Impl)
    get_builder_cls = staticmethod(lambda: Builder)
    supports_sliding_window = classmethod(lambda cls: True)
