"""What the connector does with a request beyond reading its fields."""

from typing import Any

from vllm.v1.core.sched.prefix_lm_scheduler import PREFIX_LM_LEN
from vllm.v1.request import RequestStatus


def has_failed(request: Any) -> bool:
    return bool(request.status == RequestStatus.FINISHED_ERROR)


def depends_on_later_input(request: Any) -> bool:
    """Whether its tokens may yet be replaced, or their KV depends on more than those before."""
    sampling, pooling = request.sampling_params, request.pooling_params
    return bool(
        request.resumable
        or (sampling is not None and PREFIX_LM_LEN in (sampling.extra_args or {}))
        or (pooling is not None and pooling.extra_kwargs)  # Such as the tokens' types.
    )


def set_cache_salt(request: Any, salt: str | None) -> None:
    """vLLM has already hashed the request's blocks with the salt that it came with."""
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()
