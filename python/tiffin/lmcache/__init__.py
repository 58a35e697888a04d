"""An L2 adapter that lets LMCache's server keep its chunks in Tiffin."""

try:
    from tiffin.lmcache._adapter import TiffinL2Adapter
except ModuleNotFoundError as error:
    if error.name not in ("lmcache", "torch"):
        raise
    raise ModuleNotFoundError(
        "tiffin.lmcache needs lmcache; run `pip install lmcache`", name="lmcache"
    ) from error

__all__ = ["TiffinL2Adapter"]
