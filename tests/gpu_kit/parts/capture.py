"""A client's whole life on one thread, while another captures a CUDA graph in the global mode."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

import tiffin
from benchmarks.micro.gpu import await_registration
from gpu_kit.paged_cache import MIB
from gpu_kit.rig import Rig

_FAKE_STREAM = 7


@contextlib.contextmanager
def _capturing(rig: Rig, graph: "torch.cuda.CUDAGraph | None") -> Iterator[None]:
    if rig.fake is None:
        with torch.cuda.graph(graph, capture_error_mode="global"):
            yield
    else:
        rig.fake.controls.capturing_stream = _FAKE_STREAM
        yield
        rig.fake.controls.capturing_stream = 0


def _is_refused(store: tiffin.Store, tensor: torch.Tensor) -> bool:
    try:
        store.put("captured", tensor)
    except tiffin.InvalidArgument as error:
        return "being captured" in str(error)
    return False


def run(rig: Rig) -> None:
    value, staged, direct = (rig.noise(1024, 8192) for _ in range(3))
    counter = torch.zeros(1, device=rig.device)

    def use_store(address: str) -> None:
        with tiffin.connect(address, timeout=20) as store:
            store.put("key", rig.on_gpu(value[:, :4096]))
            store.get_into("key", rig.on_gpu(staged[:, :4096]))
            await_registration(store)
            store.get_into("key", rig.on_gpu(direct[:, :4096]))
        time.sleep(0.5)  # The arena is unregistered in the background.

    graph = torch.cuda.CUDAGraph() if rig.is_real else None
    with rig.node(256 * MIB) as node, ThreadPoolExecutor(1) as thread:
        with _capturing(rig, graph):
            counter += 1
            thread.submit(use_store, node.address).result()
            if rig.is_real:
                with tiffin.connect(node.address) as store:
                    rig.check("a put on the captured stream is refused", _is_refused(store, value))
            counter += 1
        if graph is not None:
            graph.replay()
    rig.check("the graph is whole", counter.item() == 2)
    for name, tensor in {"first": staged, "registered": direct}.items():
        is_same = torch.equal(tensor[:, :4096], value[:, :4096])
        rig.check(f"a {name} get during the capture gives the bytes", is_same)
