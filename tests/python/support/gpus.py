"""Makes tensors on a GPU: a real one if TIFFIN_TEST_GPU=1, and otherwise the C++ tests' fake."""

import os

import torch

from gpu_kit.fake import FakeCuda
from processes import ROOT

IS_REAL = os.environ.get("TIFFIN_TEST_GPU") == "1"
FAKE_MODULE = ROOT / "build" / "release" / "tests" / "cpp" / "libtiffin_fake_cuda.so"
FAKE = None if IS_REAL else FakeCuda(str(FAKE_MODULE))
DEVICE = "cuda" if IS_REAL else "cpu"


def view_on_gpu(tensor, ordinal=0):
    """Wraps a tensor on DEVICE so that Tiffin treats it as being on a GPU."""
    return tensor if IS_REAL else FAKE.on_gpu(tensor, ordinal)


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)


def delay():
    """Keeps the current stream busy, so that later work is still pending when a call starts."""
    if IS_REAL:
        torch.cuda._sleep(200_000_000)
