"""Determines what the bytes of a layer's pages mean, and whether they have a canonical form."""

from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, MLAAttention
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

from tiffin.errors import InvalidArgument
from tiffin.vllm._cache_layout import BACK_END_PREFIX, FLOAT_DTYPES
from tiffin.vllm._internals.rotaries import is_latent

# These pass their keys and values to the back end as they are, and call the connector before they
# read their pages. A subclass may do neither.
STANDARD_LAYERS = (Attention, ChunkedLocalAttention, MLAAttention)
# These write each token's key followed by its value, or MLA's latent followed by its rotary part.
_STANDARD_BACK_ENDS = (
    *("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION"),
    *("TRITON_FLASH_ATTN", "TRITON_FLASHINFER"),
    *("FLASH_ATTN_MLA", "FLASHMLA", "FLASHINFER_MLA", "CUTLASS_MLA", "TRITON_MLA"),
    "TOKENSPEED_MLA",
)
# These spec fields affect only where a page lies, not what it contains.
_PLACEMENT_FIELDS = ("block_stride_alignment", "page_size_padded")


class PageContent(NamedTuple):
    """The fields of `CacheLayer` with the same names."""

    content: str
    row_content: str
    canonical_refusal: str


def describe_pages(config: Any, spec: Any, layer: Any, tensor: torch.Tensor) -> PageContent:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgument("a layer's cache is not one tensor")
    back_end = layer.get_attn_backend().get_name() if hasattr(layer, "get_attn_backend") else ""
    fields = {name: value for name, value in vars(spec).items() if name not in _PLACEMENT_FIELDS}
    # A back end may pack the same spec differently on different GPUs, as FlashInfer does with NVFP4
    # scales. So only plain keys and values are shared between architectures.
    device = tensor.device.type if _is_plain(spec) else _architecture(tensor.device)
    interleave = config.parallel_config.cp_kv_cache_interleave_size
    content = f"{type(spec).__name__} {fields} {back_end} {device} {interleave}"
    if refusal := _canonical_refusal(config, spec, layer, tensor):
        return PageContent(content, "", refusal)
    row = f"keys of {spec.head_size} and values of {spec.head_size_v}"
    is_vllms = type(getattr(layer, "impl", None)).__module__.startswith("vllm.")
    if is_vllms and back_end in _STANDARD_BACK_ENDS:
        return PageContent(content, row, "")
    # A back end that passes this check keeps heads and tokens apart, so its own engines can share
    # at any shape. It may still read the rows in its own way, so its name stays in the keys.
    try:
        check_page_order(layer, tensor)
    except Exception:  # The back end's own code runs here, and may not have the method at all.
        return PageContent(
            content, "", f"the attention back end {back_end} has its own page format"
        )
    return PageContent(content, f"{row}{BACK_END_PREFIX}{back_end}", "")


def is_dense(spec: Any) -> bool:
    """Whether the spec is attention with KV for every token, neither sparse nor compressed."""
    return bool(
        isinstance(spec, AttentionSpec) and spec.cache_role is None and spec.tokens_per_state == 1
    )


@torch.inference_mode()
def check_page_order(layer: Any, tensor: torch.Tensor) -> None:
    """Have the back end write one page, since some use another order than the shape suggests.

    The page used is vLLM's null block, which holds no request's KV.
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
            raise InvalidArgument("the attention back end fills its pages in a non-standard order")
    finally:
        tensor[0].copy_(before)


def _canonical_refusal(config: Any, spec: Any, layer: Any, tensor: torch.Tensor) -> str:
    if not isinstance(spec, AttentionSpec):
        return "the model has recurrent state, or another cache that is not KV"
    if not is_dense(spec):
        return "the model's attention is sparse or compressed"
    if not _is_plain(spec) or tensor.dtype != spec.dtype:
        return "the KV cache is quantised or packed"
    if config.parallel_config.decode_context_parallel_size > 1:
        return "context parallelism is on"
    shape = (spec.num_kv_heads, spec.head_size + spec.head_size_v)
    if (
        type(layer) not in STANDARD_LAYERS
        or type(spec) not in (AttentionSpec, MLAAttentionSpec)
        or tensor.shape[1::2] != shape
    ):
        return "the model has attention layers of its own"
    return ""


def _is_plain(spec: Any) -> bool:
    return (
        is_dense(spec)
        and not spec.kv_quant_mode
        and spec.dtype in FLOAT_DTYPES
        and spec.num_head_slots is None
        and spec.state_content_bytes is None
    )


def _architecture(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    major, minor = torch.cuda.get_device_capability(device)
    return f"cuda {major}.{minor}"
