"""What the connector does with a request beyond reading its fields."""

from typing import Any

from vllm.v1.request import RequestStatus


def has_failed(request: Any) -> bool:
    return bool(request.status == RequestStatus.FINISHED_ERROR)


def set_cache_salt(request: Any, salt: str | None) -> None:
    """vLLM has already hashed the request's blocks with the salt that it came with."""
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()
