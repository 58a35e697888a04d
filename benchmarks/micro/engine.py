"""Measures vLLM's time to first token and between tokens, with and without the connector."""

import itertools
import random
import statistics
import time
from collections import defaultdict
from typing import Any

import torch
import vllm

from benchmarks.micro.model import CACHED_TOKENS, NEW_TOKENS
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.first_token import MODEL
from tiffin.bench.node import running_node

_WARM_PER_ROUND = 3
_STREAM_TOKENS = 300
_TOKENS_BETWEEN_ARRIVALS = 10
_ARRIVING_TOKENS = 64


def _start(address: str | None) -> Any:
    """Start vLLM with the connector if `address` is given, or else with its own prefix cache."""
    options: dict[str, Any] = {"max_model_len": 4096, "block_size": 16, "max_num_seqs": 4}
    options |= {"kv_cache_memory_bytes": 512 << 20, "gpu_memory_utilization": 0.1}
    if not torch.cuda.is_available():
        options |= {"dtype": "float32", "enforce_eager": True}
        options["compilation_config"] = {"custom_ops": ["none"]}
    if address is not None:
        options["kv_transfer_config"] = {
            "kv_connector": "TiffinConnector",
            "kv_connector_module_path": "tiffin.vllm",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"address": address},
        }
    return vllm.LLM(
        MODEL, skip_tokenizer_init=True, enable_prefix_caching=address is None, **options
    )


def _sampling(tokens: int) -> Any:
    return vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


def _first_token(llm: Any, prompt: list[int], cached: int) -> tuple[float, int]:
    started = time.perf_counter()
    (output,) = llm.generate({"prompt_token_ids": prompt}, _sampling(1), use_tqdm=False)
    milliseconds = (time.perf_counter() - started) * 1e3
    require(output.num_cached_tokens == cached, f"{output.num_cached_tokens} tokens were cached")
    time.sleep(0.2)  # Let this engine's save finish before the other engine is timed.
    return milliseconds, output.outputs[0].token_ids[0]


def _gaps(llm: Any, arrivals: list[list[int]]) -> list[float]:
    """Return the milliseconds between one answer's tokens, while new prompts are prefilled."""
    engine, waiting, times = llm.llm_engine, iter(arrivals), []
    engine.add_request("stream", {"prompt_token_ids": next(waiting)}, _sampling(_STREAM_TOKENS))
    while engine.has_unfinished_requests():
        for output in engine.step():
            if output.request_id == "stream":
                times.append(time.perf_counter())
                if len(times) % _TOKENS_BETWEEN_ARRIVALS == 0:
                    engine.add_request(
                        str(len(times)), {"prompt_token_ids": next(waiting)}, _sampling(1)
                    )
    return [(later - earlier) * 1e3 for earlier, later in itertools.pairwise(times)]


def measure(program: str, rounds: int) -> list[Figure]:
    generator = random.Random(0)

    def tokens(count: int) -> list[int]:
        return generator.choices(range(100, 40_000), k=count)

    times: dict[tuple[str, bool], list[float]] = defaultdict(list)
    with running_node(program, 2 << 30) as node:
        engines = [("plain", _start(None)), ("ours", _start(node.address))]
        for _, llm in engines:
            _first_token(llm, tokens(256), 0)
        for _ in range(rounds):
            prefix = tokens(CACHED_TOKENS)
            for warm in [False] + [True] * _WARM_PER_ROUND:
                prompt, answers = prefix + tokens(NEW_TOKENS), set()
                engines.reverse()
                for name, llm in engines:
                    milliseconds, answer = _first_token(llm, prompt, CACHED_TOKENS * warm)
                    times[name, warm].append(milliseconds)
                    answers.add(answer)
                require(len(answers) == 1, "the outputs differ")
            engines.reverse()
        arrivals = [
            tokens(_ARRIVING_TOKENS) for _ in range(_STREAM_TOKENS // _TOKENS_BETWEEN_ARRIVALS + 1)
        ]
        gaps = {name: statistics.quantiles(_gaps(llm, arrivals), n=100) for name, llm in engines}
        for _, llm in engines:
            llm.llm_engine.engine_core.shutdown()

    figures = [
        summarise("vLLM first token, recomputed", "ms", times["plain", False]),
        summarise(
            "vLLM first token, Tiffin cold", "ms", times["ours", False], times["plain", False]
        ),
        summarise("vLLM first token, its own prefix cache", "ms", times["plain", True]),
        summarise("vLLM first token, Tiffin warm", "ms", times["ours", True], times["plain", True]),
    ]
    for percent in (50, 99):
        plain, ours = ([gaps[name][percent - 1]] for name in ("plain", "ours"))
        figures.append(summarise(f"vLLM between tokens, p{percent}", "ms", plain))
        figures.append(
            summarise(f"vLLM between tokens while saving, p{percent}", "ms", ours, plain)
        )
    return figures
