"""Tests GPU tensors in the Python API. `make test-gpu` runs these tests on a real GPU."""

import contextlib
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import tiffin
from gpus import IS_REAL, delay, noise, view_on_gpu
from processes import Node, run_python
from tiffin import kv

LAYOUT = kv.Layout("model", [kv.Group("kv", range(3), "uint8", (2, 16, 520))])
PROMPT = kv.Prompt(LAYOUT, range(64))


def pages_of(memory):
    """Makes pages from [layer, head, page, token, width], so that no page is contiguous."""
    return kv.Pages(LAYOUT, [[view_on_gpu(layer.transpose(0, 1)) for layer in memory]])


@pytest.mark.parametrize("size", [1, 4099, 3 << 20])
def test_put_and_get_into(store, size):
    value, back = noise(2, size), noise(size, 2)
    assert store.put("key", view_on_gpu(value))
    assert store.get("key") == value.cpu().numpy().tobytes()
    assert store.get_into("key", view_on_gpu(back.T)) == 2 * size
    assert torch.equal(back.T, value)
    halves = [noise(size), noise(size)]
    assert store.submit_get_many_into(["key"], [[*map(view_on_gpu, halves)]]).result() == [2 * size]
    assert torch.equal(torch.stack(halves), value)


def test_all_memory_of_a_call_must_be_on_one_device(store):
    on_gpu, on_host = store.put_many(["a", "b"], [view_on_gpu(noise(8)), bytes(8)])
    assert on_gpu is True
    assert "another device" in str(on_host)
    with pytest.raises(tiffin.InvalidArgument, match="is on a GPU"):
        kv.Prompt(LAYOUT, view_on_gpu(noise(8).long()))


def test_a_save_follows_the_work_on_the_current_stream(store):
    source, target, values = (noise(3, 2, 4, 16, 520) for _ in range(3))
    cache, from_pages = kv.Cache(store), pages_of(source)
    with torch.cuda.stream(torch.cuda.Stream()) if IS_REAL else contextlib.nullcontext():
        delay()
        source.copy_(values)
        job = cache.submit_save(PROMPT, from_pages, [[3, 1, 0, 2]])
    assert job.result() == cache.load(PROMPT, pages_of(target), [[3, 1, 0, 2]]) == 64
    assert torch.equal(target, values)


@pytest.mark.parametrize("gpu_direct", [False, True])
def test_a_plan_is_loaded_from_disk(folder, gpu_direct):
    source, target = noise(3, 2, 4, 16, 520), noise(3, 2, 4, 16, 520)
    plan = pickle.loads(pickle.dumps(kv.Plan.for_save(PROMPT, [range(4)])))
    disk = ("--disk", folder / "disk", "--disk-size", "16MiB")
    with Node(folder / "socket", "--memory", "16MiB", *disk) as node:
        store = tiffin.connect(node.address, gpu_direct=gpu_direct)
        cache, layers = kv.Cache(store), kv.LayerProgress()
        assert cache.save_plan(kv.Plan.joined([plan, plan]), pages_of(source)) == (
            [],
            source.nbytes,
        )
        assert all(store.blocks().demote(PROMPT.keys()))
        job = cache.submit_load_plan(plan, pages_of(target), by_layer=layers)
        assert job.result() == ([], source.nbytes)
        assert torch.equal(target, source)
        assert store.gpu_direct_failure() is None
        assert (store.stats()["promotions"], layers.is_assured) == (
            (0, False) if gpu_direct else (4, True)
        )


def test_a_failure_of_gpu_direct_is_true_in_a_condition(folder):
    script = """
        import gpus
        from tiffin import kv
        os.environ["TIFFIN_CUFILE_LIBRARY"] = "/absent.so"
        layout = kv.Layout("toy", [kv.Group("kv", [0], "uint8", [32768])])
        prompt = kv.Prompt(layout, range(16))
        pages = kv.Pages(layout, [[gpus.view_on_gpu(gpus.noise(1, 32768))]])
        store = tiffin.connect(sys.argv[1], gpu_direct=True)
        kv.Cache(store).save(prompt, pages, [[0]])
        store.blocks().demote(prompt.keys())
        print(kv.Cache(store).load(prompt, pages, [[0]]), store.gpu_direct_failure() or "none")
    """
    disk = ("--disk", folder / "disk", "--disk-size", "16MiB")
    with Node(folder / "socket", "--memory", "16MiB", *disk) as node:
        assert "16 libcufile.so.0 cannot be loaded" in run_python(script, node.address)


def error_with_cuda_module(module):
    script = """
        import gpus, torch
        os.environ["TIFFIN_CUDA_MODULE"] = sys.argv[1]
        try:
            tiffin.open(memory="1MiB").put("key", gpus.view_on_gpu(torch.ones(1)))
        except tiffin.Unavailable as error:
            print(error)
    """
    return run_python(script, module, TIFFIN_TEST_GPU="0", CUDA_VISIBLE_DEVICES="")


def test_an_unusable_cuda_module_is_reported_with_its_cause():
    assert "with nvcc on the PATH" in error_with_cuda_module("/absent.so")
    own = Path(tiffin.__file__).with_name("libtiffin_cuda.so")
    assert own.exists() == bool(shutil.which("nvcc"))
    assert ("GPU 0 cannot" if own.exists() else "cannot be loaded") in error_with_cuda_module(own)
