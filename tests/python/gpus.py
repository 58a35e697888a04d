"""Tensors on a GPU: the real one with TIFFIN_TEST_GPU=1, and otherwise the C++ tests' fake."""

import ctypes
import os

import torch

from processes import ROOT

IS_REAL = os.environ.get("TIFFIN_TEST_GPU") == "1"
FAKE_MODULE = ROOT / "build" / "release" / "tests" / "cpp" / "libtiffin_fake_cuda.so"
if not IS_REAL:
    os.environ["TIFFIN_CUDA_MODULE"] = os.environ["TIFFIN_CUFILE_LIBRARY"] = str(FAKE_MODULE)

_CUDA = 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Disguised:
    """Host memory that DLPack says is a GPU's."""

    def __init__(self, tensor, ordinal):
        self._tensor, self._ordinal = tensor, ordinal

    def __dlpack__(self, stream=None):
        capsule = self._tensor.__dlpack__()
        after_data = _capsule_pointer(capsule, b"dltensor") + 8
        (ctypes.c_int32 * 2).from_address(after_data)[:] = [_CUDA, self._ordinal]
        return capsule


DEVICE = "cuda" if IS_REAL else "cpu"


def seen(tensor, ordinal=0):
    """A tensor on DEVICE, as Tiffin is to be given it."""
    return tensor if IS_REAL else _Disguised(tensor, ordinal)


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)


def delay():
    """Keeps the current stream busy, so that what follows on it has not run when a call starts."""
    if IS_REAL:
        torch.cuda._sleep(200_000_000)
