"""Opens, uses and closes a client while another thread captures a CUDA graph in global mode."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

import tiffin
from benchmarks.micro.gpu import await_registration
from gpu_kit.harness import Harness
from gpu_kit.paged_cache import MIB

_FAKE_STREAM = 7


@contextlib.contextmanager
def _capturing(harness: Harness, graph: "torch.cuda.CUDAGraph | None") -> Iterator[None]:
    if harness.fake is None:
        with torch.cuda.graph(graph, capture_error_mode="global"):
            yield
    else:
        harness.fake.controls.capturing_stream = _FAKE_STREAM
        yield
        harness.fake.controls.capturing_stream = 0


def _is_refused(store: tiffin.Store, tensor: torch.Tensor) -> bool:
    try:
        store.put("captured", tensor)
    except tiffin.InvalidArgument as error:
        return "being captured" in str(error)
    return False


def run(harness: Harness) -> None:
    value, staged, direct = (harness.random_bytes(1024, 8192) for _ in range(3))
    counter = torch.zeros(1, device=harness.device)

    def use_store(address: str) -> None:
        with tiffin.connect(address, timeout=20) as store:
            store.put("key", harness.on_gpu(value[:, :4096]))
            store.get_into("key", harness.on_gpu(staged[:, :4096]))
            await_registration(store)
            store.get_into("key", harness.on_gpu(direct[:, :4096]))
        time.sleep(0.5)  # The arena is unregistered in the background.

    graph = torch.cuda.CUDAGraph() if harness.is_real else None
    with harness.node(256 * MIB) as node, ThreadPoolExecutor(1) as thread:
        with _capturing(harness, graph):
            counter += 1
            thread.submit(use_store, node.address).result()
            if harness.is_real:
                with tiffin.connect(node.address) as store:
                    harness.check(
                        "a put on the captured stream is refused", _is_refused(store, value)
                    )
            counter += 1
        if graph is not None:
            graph.replay()
    harness.check("the graph is whole", counter.item() == 2)
    for name, tensor in {"first": staged, "registered": direct}.items():
        is_same = torch.equal(tensor[:, :4096], value[:, :4096])
        harness.check(f"a {name} get during the capture gives the bytes", is_same)
