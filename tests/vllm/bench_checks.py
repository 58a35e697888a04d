"""Measures the cost of checking the weights: `pytest -s tests/vllm/bench_checks.py`.

TIFFIN_BENCH_MODEL names the model, and TIFFIN_TEST_GPU=1 puts it on a GPU.
"""

import os
import statistics
import time

import pytest

from engines import ON_GPU, engine

MODEL = os.environ.get("TIFFIN_BENCH_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_call_of_an_engine_in_the_callers_process(node, frozen):
    settings = {"address": node.address, "frozen_weights": frozen}
    with engine(
        MODEL, settings, dtype="auto", gpu_memory_utilization=0.8 if ON_GPU else 0.1
    ) as tested:
        seconds = []
        for _ in range(21):
            started = time.perf_counter()
            assert tested.generate([[1]], 1)[0][1] == 0
            seconds.append(time.perf_counter() - started)
    print(f"\nfrozen_weights={frozen}: {1000 * statistics.median(seconds):.1f} ms for one token")
