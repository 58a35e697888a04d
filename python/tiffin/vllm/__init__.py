"""A KV connector that gives vLLM a cache which is shared between engines and outlives them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tiffin.vllm._connector import TiffinConnector

__all__ = ["TiffinConnector"]


def __getattr__(name: str) -> object:
    # The connector is imported on demand, so that the worker can be imported without vLLM.
    if name != "TiffinConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tiffin.vllm._internals.version import require_supported_version

    # Check the version first, because the import below may fail on an unsupported one.
    require_supported_version()
    from tiffin.vllm._connector import TiffinConnector

    return TiffinConnector
