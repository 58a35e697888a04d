"""A digest of all that shapes a model's KV. Names and paths are no part of it."""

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
from tiffin.hf._layers import matmul_precision
from tiffin.hf._probe import UnsupportedModel
from tiffin.hf._reuse import Bypass
from tiffin.hf._survey import Survey
from tiffin.hf._values import digest
from tiffin.hf._weights import Weight, Weights

# The KV passes through these, though no layer refers to them.
_CACHE_CLASSES = (DynamicCache, DynamicSlidingWindowLayer)
# The switches that choose PyTorch's kernels and their precision. Older releases lack some.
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
    """All of a model's identity but the values in its tensors."""

    text: str
    weights: list[Weight]
    # Where each weight is. A device's number is no part of the digest.
    devices: tuple[torch.device, ...]
    has_own_code: bool  # Remote code, a user's layers, or hooks.


class Identity:
    """It is not safe for two threads at once."""

    def __init__(self, model: Any, frozen_weights: bool, is_vouched_for: bool) -> None:
        self._model = model
        self._is_vouched_for = is_vouched_for
        self._weights = Weights(frozen_weights)

    def describe(self) -> Description:
        """Raises `Bypass` or `UnsupportedModel` if the model cannot be identified."""
        survey = Survey(self._model, self._is_vouched_for)
        try:
            # `generate` does not go through torch.compile's wrapper of a whole model.
            model = getattr(self._model, "_orig_mod", self._model)
            facts = [survey.describe(model), *_global_hooks(survey)]
            classes = (*survey.classes, *_CACHE_CLASSES)
            installed = installed_code(classes, survey.functions.values(), survey.names)
            for place, patch in sorted(installed.patches, key=lambda pair: pair[0]):
                facts.append(place + survey.describe_hook(patch, f"{place} is patched"))
        except (Bypass, UnsupportedModel):
            raise
        except Exception as error:  # A model can refer to any object, and that may raise anything.
            raise Bypass(f"{survey.place} cannot be described ({type(error).__name__})") from error
        devices = tuple(of.device for of in survey.weights if isinstance(of, torch.Tensor))
        facts += [installed.digest, repr(_settings(set(devices)))]
        return Description("\n".join(facts), survey.weights, devices, survey.has_own_code)

    def digest(self, description: Description) -> str:
        """Unless they are frozen, this reads all weights."""
        return digest(" ".join([description.text, *self._weights.digests(description.weights)]))


def _global_hooks(survey: Survey) -> list[str]:
    modes = [
        *torch.overrides._get_current_function_mode_stack(),
        *_get_current_dispatch_mode_stack(),
    ]
    return [
        survey.describe_hooks(torch_module._global_forward_pre_hooks, "every module"),
        survey.describe_hooks(torch_module._global_forward_hooks, "every module"),
        *(
            survey.describe_hook(mode, f"{type(mode).__name__} intercepts PyTorch's operations")
            for mode in modes
            if not isinstance(mode, DeviceContext)
        ),
    ]


def _settings(devices: set[torch.device]) -> list[object]:
    facts: list[object] = [torch.__version__, torch.get_default_dtype(), matmul_precision()]
    for switch in _SWITCHES:
        # PyTorch refuses to read an older switch once its successor has been set.
        with contextlib.suppress(RuntimeError):
            facts.append(switch())
    for kind in sorted({"cpu", "cuda", *(device.type for device in devices)}):
        facts.append(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))
    gpus = {torch.cuda.get_device_capability(of) for of in devices if of.type == "cuda"}
    return [*facts, sorted(gpus)]
