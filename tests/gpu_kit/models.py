"""Holds the helpers shared by the parts that run Transformers models."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

GREEDY = {
    "max_new_tokens": 1,
    "do_sample": False,
    "return_dict_in_generate": True,
    "output_logits": True,
}


def cache_of(output: Any) -> Any:
    """Return the KV cache of a `generate` output. Its key depends on the Transformers version."""
    return output["cache" if "cache" in output else "past_key_values"]


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@contextlib.contextmanager
def logged_warnings() -> Iterator[list[str]]:
    """Collect Tiffin's warnings, which is how `tiffin.hf` reports that it took a slower path."""
    messages: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return True

    logger = logging.getLogger("tiffin")
    logger.addFilter(collect)
    try:
        yield messages
    finally:
        logger.removeFilter(collect)
