"""Derives the groups of a layout from a model's Hugging Face config."""

import json
import os
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from tiffin import _native
from tiffin.errors import InvalidArgument
from tiffin.kv._layout import Group


def model_groups(
    config: Any = None,
    *,
    block_tokens: int = 16,
    snapshot_tokens: int = 256,
    dtype: Any = None,
    indexer_dtype: Any = None,
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
    context_parallel: int = 1,
    windows: Sequence[int] = (),
    layers: int = 0,
    kv_heads: int = 0,
    head_dim: int = 0,
) -> list[Group]:
    """Return the groups that hold a model's cache.

    `config` is a Transformers config, a dict, or the path of a config.json or its folder. Without
    one, give `layers`, `kv_heads` and `head_dim`. A config with an unsupported cache raises
    `InvalidArgument`. `dtype` and `indexer_dtype` are the types of the KV and of an indexer's keys,
    and default to what vLLM would use. `snapshot_tokens` is the block size of recurrent state.
    `windows` gives upper limits on the attention layers' windows, and is repeated to cover all
    those layers. Different limits require a config that gives each layer's type.

    Pages are `[2, heads, tokens, head_dim]` for keys and values, or `[heads, tokens, both widths]`
    if those differ; `[rows, width]` for a latent, an indexer or a compressor; `[channels, kernel]`
    for a convolution; and `[heads, values]` for a state.
    """
    if config is not None and (layers or kv_heads or head_dim):
        raise InvalidArgument("give a config, or layers, kv_heads and head_dim, but not both")
    deployment = SimpleNamespace(
        block_tokens=block_tokens,
        snapshot_tokens=snapshot_tokens,
        dtype=str(dtype or "").removeprefix("torch."),
        indexer_dtype=str(indexer_dtype or "").removeprefix("torch."),
        tensor_parallel=tensor_parallel,
        pipeline_parallel=pipeline_parallel,
        context_parallel=context_parallel,
        windows=windows,
        layers=layers,
        kv_heads=kv_heads,
        head_dim=head_dim,
    )
    source = None if config is None else _text_or_path(config)
    return [Group(*fields) for fields in _native.model_groups(source, deployment)]


def _text_or_path(config: Any) -> str | bytes:
    if isinstance(config, Mapping):
        return json.dumps(dict(config), default=str)
    if hasattr(config, "to_json_string"):
        return str(config.to_json_string(use_diff=False))
    if not isinstance(config, str | os.PathLike):
        raise InvalidArgument(f"config is {config!r}; give a Transformers config, a dict or a path")
    return os.fsencode(config)
