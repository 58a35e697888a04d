"""A HiCache storage back end that lets SGLang keep its pages in Tiffin."""

try:
    from tiffin.sglang._storage import TiffinStorage
except ModuleNotFoundError as error:
    if error.name not in ("sglang", "torch"):
        raise
    raise ModuleNotFoundError(
        "tiffin.sglang needs sglang; run `pip install sglang`", name="sglang"
    ) from error

__all__ = ["TiffinStorage"]
