"""Checks that the installed vLLM is a version that the connector supports."""

from tiffin.errors import InvalidArgument

_SUPPORTED = ("0.35", "0.36")


def installed_version() -> str:
    try:
        import vllm
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "vllm"):
            raise
        raise ModuleNotFoundError(
            "tiffin.vllm needs vllm; run `pip install vllm`", name="vllm"
        ) from error
    return str(vllm.__version__)


def installed_series() -> str:
    return ".".join(installed_version().split(".")[:2])


def require_supported_version() -> None:
    """Another version may lay out its pages differently, which would cause wrong answers."""
    if installed_series() not in _SUPPORTED:
        raise InvalidArgument(
            f"the Tiffin connector works with vLLM {' and '.join(_SUPPORTED)}, but vLLM "
            f"{installed_version()} is installed; run `pip install 'vllm=={_SUPPORTED[-1]}.*'`, "
            "or start vLLM without the connector"
        )
