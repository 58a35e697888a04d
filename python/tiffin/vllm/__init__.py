"""A KV connector that gives vLLM a cache which engines share, and which outlives them."""

try:
    from tiffin.vllm._connector import TiffinConnector
except ModuleNotFoundError as error:
    if error.name not in ("torch", "vllm"):
        raise
    raise ModuleNotFoundError(
        "tiffin.vllm needs vllm; run `pip install vllm`", name="vllm"
    ) from error

__all__ = ["TiffinConnector"]
