"""Tests GPU calls with several threads and devices, and dying processes, on the fake runtime."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tiffin
from gpus import FAKE, noise
from processes import Node, eventually, python_process


def test_a_tensor_is_exported_and_synchronised_on_its_own_device_from_any_thread(
    store, monkeypatch
):
    """Stands in for PyTorch on several GPUs, which exports only from the current device."""
    current, streams = threading.local(), []

    class OnGpu2(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 2

        def __dlpack__(self, stream=None, max_version=None):
            if getattr(current, "device", 0) != 2:
                raise BufferError("Can't export tensors on a different CUDA device index")
            return FAKE.on_gpu(self.as_subclass(torch.Tensor), 2).__dlpack__()

    @contextlib.contextmanager
    def device(index):
        current.device = index
        yield
        current.device = 0

    def current_stream(index):
        streams.append(index)
        return SimpleNamespace(cuda_stream=77)

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    value = noise(100)
    with ThreadPoolExecutor(1) as thread:
        FAKE.controls.busy_stream = 77
        with pytest.raises(tiffin.Timeout, match="earlier work"):
            thread.submit(store.put, "key", value.as_subclass(OnGpu2), timeout=0.02).result()
        FAKE.controls.busy_stream = 0
        assert thread.submit(store.put, "key", value.as_subclass(OnGpu2)).result()
        assert thread.submit(lambda: current.device).result() == 0
    assert store.get("key") == value.numpy().tobytes()
    assert streams == [2, 2]


def test_an_idle_client_unmaps_a_dead_nodes_arena(folder):
    with Node(folder / "socket", "--memory", "16MiB") as node:
        script = """
            store = tiffin.connect(sys.argv[1])
            print("connected", flush=True)
            time.sleep(300)
        """
        with python_process(script, node.address) as idle:
            maps = Path(f"/proc/{idle.pid}/maps")
            assert "tiffin-arena" in maps.read_text()
            node.kill()
            assert eventually(lambda: "tiffin-arena" not in maps.read_text())


def test_what_a_gpu_was_filling_stays_reserved_until_its_process_has_exited(folder):
    """A dying process closes its socket first, and its GPU stops later."""
    script = """
        import gpus, socket, stat, threading
        store, value = tiffin.connect(sys.argv[1]), gpus.view_on_gpu(gpus.noise(64, 64).T)
        store.put("first", value)
        gpus.FAKE.controls.launches_allowed = 0
        threading.Thread(target=store.put, args=("key", value), daemon=True).start()
        print("saving", flush=True)
        sys.stdin.readline()
        for descriptor in range(3, 64):
            if os.path.exists(f"/proc/self/fd/{descriptor}"):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    socket.socket(fileno=os.dup(descriptor)).shutdown(socket.SHUT_RDWR)
        time.sleep(300)
    """
    with Node(folder / "socket", "--memory", "16MiB") as node:
        store = tiffin.connect(node.address)
        with python_process(script, node.address) as saver:
            assert eventually(lambda: store.stats()["reserved_bytes"] == 4096)
            print(file=saver.stdin, flush=True)
            assert eventually(lambda: store.stats()["clients"] == 1)
            assert store.stats()["reserved_bytes"] == 4096
        assert eventually(lambda: store.stats()["reserved_bytes"] == 0)
