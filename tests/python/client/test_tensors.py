"""Tests that any buffer or DLPack tensor is stored as its elements in row-major order."""

import array

import numpy as np
import pytest
import torch

import tiffin

VIEWS = {
    "dense": lambda x: x,
    "sliced": lambda x: x[1:, :, 2:5],
    "stepped": lambda x: x[:, ::2],
    "transposed": lambda x: x.swapaxes(0, 2),
    "scalar": lambda x: x[1:2, 2:3, 3:4].reshape(()),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool])
def test_torch_tensors(store, view, dtype):
    source = torch.randn(4, 5, 6, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = view(source).contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    store.put("key", view(source))
    assert store.get("key") == expected

    target, wanted = torch.zeros(4, 5, 6).to(dtype), torch.zeros(4, 5, 6).to(dtype)
    view(wanted).copy_(view(source))
    assert store.get_into("key", view(target)) == len(expected)
    assert torch.equal(target.view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.parametrize("view", [*VIEWS.values(), lambda x: x[::-1, :, ::-2], np.asfortranarray])
def test_numpy_arrays(store, view):
    source = view(np.arange(120, dtype=np.int16).reshape(4, 5, 6))
    store.put("key", source)
    assert store.get("key") == source.tobytes()
    target = view(np.zeros((4, 5, 6), np.int16))
    store.get_into("key", target)
    assert np.array_equal(target, source)


def test_unusual_sources(store):
    dates = np.array(["2026-01-01"], "datetime64[s]")
    record = np.zeros(1, [("Offset", "i4")])
    parts = [torch.nn.Parameter(torch.ones(2)), torch.ones(1).expand(3), torch.ones(0)]
    store.put("key", [*parts, array.array("f", [1]), dates, record])
    assert store.get("key") == np.ones(6, np.float32).tobytes() + dates.tobytes() + bytes(4)


class OnlyDlpack:
    def __init__(self, inner):
        self.__dlpack__ = inner.__dlpack__
        self.__dlpack_device__ = inner.__dlpack_device__


def test_tensors_that_would_give_wrong_bytes_are_refused(store):
    complex_ones = torch.ones(2, dtype=torch.complex64)
    for value in (complex_ones.conj(), complex_ones.conj().imag, torch.ones(2, device="meta")):
        with pytest.raises(tiffin.InvalidArgument):
            store.put("key", value)

    frozen = np.frombuffer(bytes(8), np.uint8)
    assert store.put("key", OnlyDlpack(frozen))
    with pytest.raises(tiffin.InvalidArgument, match="read-only"):
        store.get_into("key", OnlyDlpack(frozen))
    with pytest.raises(tiffin.InvalidArgument, match="share memory"):
        store.get_into("key", torch.zeros(1).expand(2))
