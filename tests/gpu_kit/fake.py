"""Exposes the C++ tests' fake CUDA runtime to Python. Host tensors stand in for GPU tensors."""

import ctypes
import os
import weakref
from typing import Any

import torch

_DLPACK_CUDA = 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Controls(ctypes.Structure):
    """The first fields of FakeCuda, in tests/cpp/fake_cuda/controls.h."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in ("capturing_stream", "violations", "busy_stream", "launches_allowed")
    )


class _FakeGpuTensor:
    """A host tensor that reports itself as a CUDA tensor through DLPack."""

    def __init__(self, tensor: torch.Tensor, ordinal: int) -> None:
        self._tensor, self._ordinal = tensor, ordinal
        self.dtype = tensor.dtype

    def __dlpack__(self, stream: int | None = None) -> Any:
        capsule = self._tensor.__dlpack__()
        device_field = _capsule_pointer(capsule, b"dltensor") + 8
        (ctypes.c_int32 * 2).from_address(device_field)[:] = [_DLPACK_CUDA, self._ordinal]
        return capsule


class FakeCuda:
    def __init__(self, module: str) -> None:
        """Tiffin loads `module` in place of its CUDA back end and of cuFile."""
        os.environ["TIFFIN_CUDA_MODULE"] = os.environ["TIFFIN_CUFILE_LIBRARY"] = module
        self._library = ctypes.CDLL(module)
        self._declare = self._library.tiffin_fake_device_memory
        self._declare.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
        self._library.tiffin_fake_cuda.restype = ctypes.POINTER(_Controls)
        self.controls = self._library.tiffin_fake_cuda().contents

    def on_gpu(self, tensor: torch.Tensor, ordinal: int = 0) -> Any:
        """Wrap a host tensor. The fake treats its storage as GPU memory until it is freed."""
        storage = tensor.untyped_storage()
        self._declare(storage.data_ptr(), storage.nbytes())
        weakref.finalize(storage, self._declare, storage.data_ptr(), 0)
        return _FakeGpuTensor(tensor, ordinal)
