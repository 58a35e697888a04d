"""Measures lossless compression on a real model's KV: the codec alone, and the disk tier with it.

Run it as `python -m benchmarks.micro.compression`, after `make build-release`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import tiffin
from tiffin.bench import command
from tiffin.bench.figures import Figure, describe_machine, require, summarise, table
from tiffin.bench.first_token import MODEL
from tiffin.bench.node import running_node

PROSE = Path("/usr/share/common-licenses/GPL-3")
PROMPT_TOKENS = 2048
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn)
TIMEOUT = 120.0


def model_kv() -> torch.Tensor:
    """Return the prompt's KV as [layers, keys and values, heads, tokens, width]."""
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = torch.tensor([tokenizer(PROSE.read_text()).input_ids[:PROMPT_TOKENS]])
    with torch.no_grad():
        layers = model.model(ids, use_cache=True).past_key_values.layers
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers])


def blocks_of(kv: torch.Tensor, tokens: int, *, heads_first: bool = True) -> torch.Tensor:
    """Return one row for each block, which has a page of keys and of values for each layer."""
    blocks: torch.Tensor = kv.unflatten(3, (-1, tokens)).permute(3, 0, 1, 2, 4, 5)
    return (blocks if heads_first else blocks.transpose(3, 4)).flatten(1)


def measure_codec(program: str, kv: torch.Tensor) -> list[Figure]:
    cases = {str(dtype).removeprefix("torch."): blocks_of(kv.to(dtype), 16) for dtype in DTYPES}
    kv = kv.bfloat16()
    cases["bfloat16, tokens first"] = blocks_of(kv, 16, heads_first=False)
    cases["bfloat16, 128 tokens"] = blocks_of(kv, 128)
    cases["bfloat16, one head"] = torch.cat([blocks_of(head, 16) for head in kv.split(1, 2)])
    figures = []
    for name, blocks in cases.items():
        with tempfile.NamedTemporaryFile(prefix="tiffin-bench-") as file:
            blocks.view(torch.uint8).numpy().tofile(file.name)
            sizes = (str(blocks.itemsize), str(blocks[0].nbytes))
            output = subprocess.check_output([program, file.name, *sizes], text=True)
        ratio, compressing, decompressing = map(float, output.split())
        figures += [
            summarise(f"{name}: compress", "GB/s", [compressing]),
            summarise(f"{name}: decompress", "GB/s", [decompressing]),
            summarise(f"{name}: size", "%", [100 / ratio]),
        ]
    return figures


def disk_round(store: tiffin.Store, values: list[torch.Tensor]) -> dict[str, float]:
    keys, total = [str(number) for number in range(len(values))], len(values) * values[0].nbytes
    start = time.perf_counter()
    require(all(store.put_many(keys, values)), "a put stored nothing")
    store.flush()
    write_seconds = time.perf_counter() - start
    used = store.stats()["disk_used_bytes"]
    require(all(store.demote(keys)), "a value stayed in memory")
    buffers = torch.zeros(len(values), len(values[0]), dtype=values[0].dtype).unbind()
    start = time.perf_counter()
    store.get_many_into(keys, buffers)
    read_seconds = time.perf_counter() - start
    require(all(map(torch.equal, buffers, values)), "wrong bytes")
    store.invalidate()
    store.flush()
    return {
        "put and flush": total / write_seconds / 1e9,
        "read": total / read_seconds / 1e9,
        "space": 100 * used / total,
    }


def measure_disk(
    program: str, folder: str, blocks: torch.Tensor, total: int, rounds: int
) -> list[Figure]:
    values = [blocks[number % len(blocks)] for number in range(total // blocks[0].nbytes)]
    samples: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for _ in range(rounds):
        for compresses in (False, True):
            with tempfile.TemporaryDirectory(prefix="tiffin-bench-", dir=folder) as scratch:
                flags = ["--disk", scratch, "--disk-size", str(2 * total)]
                flags += ["--disk-compression"] * compresses
                with (
                    running_node(program, 2 * total, *flags) as node,
                    tiffin.connect(node.address, timeout=TIMEOUT) as store,
                ):
                    for name, sample in disk_round(store, values).items():
                        samples[name, compresses].append(sample)
    return [
        summarise(
            f"disk, {'compressed' if compresses else 'plain'}: {name}",
            "%" if name == "space" else "GB/s",
            measured,
            samples[name, False] if compresses else None,
        )
        for (name, compresses), measured in samples.items()
    ]


def print_figures(arguments: argparse.Namespace) -> bool:
    kv = model_kv()
    torch.set_num_threads(1)  # PyTorch's idle threads would spin and compete with the node.
    blocks, total = blocks_of(kv.bfloat16(), 16), command.working_set(arguments)
    figures = measure_codec(arguments.codec, kv)
    figures += measure_disk(arguments.program, arguments.disk, blocks, total, arguments.rounds)
    text = f"{describe_machine()}\n\n{table(figures)}"
    print(json.dumps([asdict(row) for row in figures], indent=2) if arguments.json else text)
    return True


def main() -> int:
    parser = command.common_parser("python -m benchmarks.micro.compression", __doc__)
    codec = "build/release/tiffin_compression_benchmark"
    parser.add_argument("--codec", default=codec, help=f"the codec's benchmark program ({codec})")
    return command.run(partial(print_figures, command.parse(parser)))


if __name__ == "__main__":
    sys.exit(main())
