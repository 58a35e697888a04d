"""Knows the versions of vLLM that the connector supports, and which of them share KV."""

import re
from collections.abc import Iterable

from tiffin.errors import InvalidArgument

_SUPPORTED = ("0.35", "0.36")
_MODEL_MODULE = re.compile(r"vllm\.(?:model_executor\.)?models\.(.*)")
# The model code that was compared between the supported versions, and computes the same KV in them.
# Other code may have had a fix, or may order a key's elements differently.
_COMPARED_MODULES = re.compile(
    r"llama4?|llama_eagle3?|mistral|mixtral|qwen3(_moe)?|gemma[23]|gpt_oss|glm4(_moe)?|deepseek_v2"
    r"|granite|minimax_m2|interfaces(_base)?|utils"
    r"|transformers(\.(base|causal|moe|layers|utils|fusers\..*))?"
)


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


def computes_alike_in_all_versions(modules: Iterable[str]) -> bool:
    """Whether a model with classes from these Python modules shares KV across vLLM's versions."""
    is_release = re.fullmatch(r"[\d.]+(\.post\d+)?(\+(cu|rocm|cpu)\w*)?", installed_version())
    matches = filter(None, map(_MODEL_MODULE.fullmatch, modules))
    return bool(is_release) and all(_COMPARED_MODULES.fullmatch(match[1]) for match in matches)


def require_supported_version() -> None:
    """Another version may lay out its pages differently, which would cause wrong answers."""
    if installed_series() not in _SUPPORTED:
        raise InvalidArgument(
            f"the Tiffin connector works with vLLM {' and '.join(_SUPPORTED)}, but vLLM "
            f"{installed_version()} is installed; run `pip install 'vllm=={_SUPPORTED[-1]}.*'`, "
            "or start vLLM without the connector"
        )
