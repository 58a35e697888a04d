"""Converts between PyTorch's or NumPy's tensors and plain memory.

The intermediate form is a "raw" NumPy array of integers as wide as the tensor's elements. It keeps
every bit of every dtype, and is copied without the GIL and without PyTorch's threads, which do not
survive fork.
"""

import contextlib
import importlib
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tiffin.errors import InvalidArgument
from tiffin.samples._format import ALIGNMENT, ELEMENT_BYTES, MAX_AXES, Field

Array: TypeAlias = np.ndarray[Any, Any]

_RAW_DTYPES = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


def _raw_dtype(field: Field) -> str:
    return _RAW_DTYPES[ELEMENT_BYTES[field.dtype]]


def raw_array_at(memory: Array, offset: int, field: Field) -> Array:
    return np.ndarray(field.shape, _raw_dtype(field), memory, offset)


def new_memory(size: int) -> Array:
    """Allocate aligned memory without touching its pages."""
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % ALIGNMENT
    return memory[start : start + size]


def new_pinned_memory(size: int) -> Array:
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


class Source(NamedTuple):
    """One of the caller's tensors."""

    field: Field
    # The tensor's memory viewed as integers: a NumPy array on the host, or else a torch tensor.
    raw: Any

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.raw, np.ndarray)

    @property
    def is_on_cuda(self) -> bool:
        return not self.is_on_host and self.raw.is_cuda

    def copy_to(self, target: Array) -> None:
        """Copy synchronously, after the work that is queued on the current stream."""
        if self.is_on_host:
            np.copyto(target, self.raw)
        else:
            sys.modules["torch"].from_numpy(target).copy_(self.raw)


def sources_of(tensors: Mapping[str, Any]) -> list[Source]:
    if not isinstance(tensors, Mapping) or not tensors:
        raise InvalidArgument("a sample is a dict of one or more tensors, such as {'ids': ids}")
    return [_source(name, tensor) for name, tensor in tensors.items()]


def _source(name: str, tensor: Any) -> Source:
    if not isinstance(name, str):
        raise InvalidArgument(f"a tensor is named {name!r}; give a str")
    if isinstance(tensor, np.ndarray | np.generic):
        return _from_numpy(name, tensor)
    # If this is a torch tensor, the caller has already imported torch.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        return _from_torch(torch, name, tensor)
    raise InvalidArgument(
        f"{name!r} is a {type(tensor).__name__}; give a torch tensor or a NumPy array"
    )


def _from_numpy(name: str, value: Any) -> Source:
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, masked.MaskedArray):
        raise InvalidArgument(f"{name!r} is a masked array; give its data and its mask separately")
    array = np.asarray(value)
    if not array.dtype.isnative:
        raise InvalidArgument(f"{name!r} is not in this host's byte order; convert it with astype")
    field = _field(name, array.dtype.name, array.shape)
    return Source(field, array.view(_raw_dtype(field)))


def _from_torch(torch: Any, name: str, tensor: Any) -> Source:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise InvalidArgument(f"{name!r} is a sparse, nested or meta tensor; give a dense one")
    field = _field(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
    try:
        raw = tensor.detach().resolve_conj().resolve_neg().view(getattr(torch, _raw_dtype(field)))
        return Source(field, raw.numpy() if raw.is_cpu else raw)
    except RuntimeError as error:
        raise InvalidArgument(
            f"{name!r} does not expose its memory ({error}); give a plain tensor"
        ) from error


def _field(name: str, dtype: str, shape: tuple[int, ...]) -> Field:
    if dtype not in ELEMENT_BYTES:
        raise InvalidArgument(f"{name!r} has dtype {dtype}; give one of {', '.join(ELEMENT_BYTES)}")
    if len(shape) > MAX_AXES:
        raise InvalidArgument(f"{name!r} has {len(shape)} axes; reshape it to {MAX_AXES} or fewer")
    return Field(name, dtype, shape)


class NumpyTensors:
    """Makes a reader's tensors as NumPy arrays."""

    is_on_host = True
    cuda_device = None

    def __init__(self, device: Any) -> None:
        if str(device) != "cpu":
            raise InvalidArgument(f"NumPy has no device {device!r}; give framework='torch'")

    def make(self, field: Field, raw: Array) -> Any:
        if not hasattr(np, field.dtype):
            # Importing ml_dtypes registers bfloat16 and the 8-bit floats with NumPy.
            with contextlib.suppress(ImportError):
                importlib.import_module("ml_dtypes")
        try:
            return raw.view(np.dtype(field.dtype))
        except TypeError:
            raise InvalidArgument(
                f"{field.name!r} has dtype {field.dtype}, which NumPy lacks; "
                "read it with framework='torch', or install ml_dtypes"
            ) from None


def torch_dtype(field: Field) -> Any:
    dtype = getattr(sys.modules["torch"], field.dtype, None)
    if dtype is None:
        raise InvalidArgument(
            f"{field.name!r} has dtype {field.dtype}, which this torch lacks; upgrade it"
        )
    return dtype


class TorchTensors:
    """Makes a reader's tensors as PyTorch tensors, on any device."""

    def __init__(self, device: Any) -> None:
        try:
            self._torch = importlib.import_module("torch")
        except ImportError:
            raise InvalidArgument(
                "torch is not installed; install it, or give framework='numpy'"
            ) from None
        try:
            # This also fixes which GPU "cuda" means.
            self._device = self._torch.empty(0, device=device).device
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise InvalidArgument(
                f"torch cannot use the device {device!r} ({error}); give one such as 'cpu'"
            ) from error
        self.is_on_host: bool = self._device.type == "cpu"
        self.cuda_device: Any = self._device if self._device.type == "cuda" else None

    def make(self, field: Field, raw: Array) -> Any:
        dtype = torch_dtype(field)
        if not raw.flags.writeable:
            raw = np.asarray(_WritableAlias(raw))
        tensor = self._torch.from_numpy(raw)
        return (tensor if self.is_on_host else tensor.to(self._device)).view(dtype)


class _WritableAlias:
    """Presents a read-only array as writable, to avoid PyTorch's warning, and keeps it alive."""

    def __init__(self, array: Array) -> None:
        self._array = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}
