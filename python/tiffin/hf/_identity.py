"""Computes a digest of everything that affects a model's KV, excluding names and paths."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers.cache_utils import DynamicCache, DynamicSlidingWindowLayer

from tiffin.hf._code import installed_code
from tiffin.hf._describe_model import ModelDescriber
from tiffin.hf._describe_values import digest
from tiffin.hf._layers import matmul_precision
from tiffin.hf._probe import UnsupportedModel
from tiffin.hf._reuse import Bypass
from tiffin.hf._weights import Weight, Weights

# The KV passes through these classes, though no layer refers to them.
_CACHE_CLASSES = (DynamicCache, DynamicSlidingWindowLayer)
# The flags that select PyTorch's kernels and their precision. Older releases lack some.
_SWITCHES = [
    getter
    for name in (
        "blas_preferred_backend",
        "cublas_allow_bf16_reduced_precision_reduction",
        "cublas_allow_fp16_accumulation",
        "cublas_allow_fp16_reduced_precision_reduction",
        "cudnn_allow_tf32",
        "cudnn_enabled",
        "cudnn_sdp_enabled",
        "deterministic_algorithms",
        "fa3_sdp_enabled",
        "fa4_sdp_enabled",
        "flash_sdp_enabled",
        "math_sdp_allow_fp16_bf16_reduction",
        "math_sdp_enabled",
        "mem_efficient_sdp_enabled",
        "mkldnn_enabled",
        "onednn_allow_tf32",
    )
    if (getter := getattr(torch._C, f"_get_{name}", None))
]
if _precision := getattr(torch._C, "_get_fp32_precision_getter", None):
    _SWITCHES += [
        functools.partial(_precision, backend, operation)
        for backend in ("cuda", "mkldnn")
        for operation in ("conv", "matmul")
    ]


@dataclass(frozen=True)
class Description:
    """A model's identity, except for the values in its tensors."""

    text: str
    weights: list[Weight]
    # The device of each weight. A device's index is not part of the digest.
    devices: tuple[torch.device, ...]
    has_custom_code: bool  # Remote code, user-defined layers, or hooks.


class Identity:
    """Not thread-safe. `has_salt` is true if the caller's salt covers hooks and patches."""

    def __init__(self, model: Any, frozen_weights: bool, has_salt: bool) -> None:
        self._model = model
        self._has_salt = has_salt
        self._weights = Weights(frozen_weights)

    def describe(self) -> Description:
        """Raises `Bypass` or `UnsupportedModel` if the model cannot be identified."""
        describer = ModelDescriber(self._model, self._has_salt)
        try:
            # `generate` bypasses torch.compile's wrapper around a whole model.
            model = getattr(self._model, "_orig_mod", self._model)
            parts = [describer.describe(model), *_global_hooks(describer)]
            classes = (*describer.classes, *_CACHE_CLASSES)
            installed = installed_code(classes, describer.functions.values(), describer.names)
            for place, patch in sorted(installed.patches, key=lambda pair: pair[0]):
                parts.append(place + describer.describe_hook(patch, f"{place} is patched"))
        except (Bypass, UnsupportedModel):
            raise
        except Exception as error:  # A model can refer to arbitrary objects, which may raise.
            raise Bypass(
                f"{describer.place} cannot be described ({type(error).__name__})"
            ) from error
        devices = tuple(each.device for each in describer.weights if isinstance(each, torch.Tensor))
        parts += [installed.digest, repr(_settings(set(devices)))]
        return Description("\n".join(parts), describer.weights, devices, describer.has_custom_code)

    def digest(self, description: Description) -> str:
        """Reads all weights, unless they are frozen."""
        return digest(" ".join([description.text, *self._weights.digests(description.weights)]))


def _global_hooks(describer: ModelDescriber) -> list[str]:
    modes = [
        *torch.overrides._get_current_function_mode_stack(),
        *_get_current_dispatch_mode_stack(),
    ]
    return [
        describer.describe_hooks(torch_module._global_forward_pre_hooks, "every module"),
        describer.describe_hooks(torch_module._global_forward_hooks, "every module"),
        *(
            describer.describe_hook(mode, f"{type(mode).__name__} intercepts PyTorch's operations")
            for mode in modes
            if not isinstance(mode, DeviceContext)
        ),
    ]


def _settings(devices: set[torch.device]) -> list[object]:
    parts: list[object] = [torch.__version__, torch.get_default_dtype(), matmul_precision()]
    for switch in _SWITCHES:
        # PyTorch raises for a legacy flag once its successor has been set.
        with contextlib.suppress(RuntimeError):
            parts.append(switch())
    for kind in sorted({"cpu", "cuda", *(device.type for device in devices)}):
        parts.append(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))
    gpus = {torch.cuda.get_device_capability(each) for each in devices if each.type == "cuda"}
    return [*parts, sorted(gpus)]
