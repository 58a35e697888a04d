"""Runs a real `vllm serve`, behind a node's document service."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import transformers

from engines import DEFAULTS, process_group, transfer_config
from processes import Node
from tiffin.bench.node import free_port
from tiny_models import VOCABULARY

_FLAGS = (
    "dtype",
    "max_model_len",
    "block_size",
    "max_num_seqs",
    "kv_cache_memory_bytes",
    "gpu_memory_utilization",
)
_TEMPLATE = (
    "{% for turn in messages %}<|turn|>{{ turn.role }}\n{{ turn.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def fetch(port, route, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{route}", data, {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return answer.read().decode()


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    node: Node
    service_port: int

    def wait_until_ready(self):
        wait_until_ready(self.process, self.port)

    def counter(self, name):
        lines = fetch(self.port, "/metrics").splitlines()
        (line,) = (line for line in lines if line.startswith(name))
        return float(line.split()[-1])


@contextlib.contextmanager
def serving(model):
    """Does not wait for vLLM to be ready, so that another engine can start in parallel."""
    port, service_port = free_port(), free_port()
    flags = ("--http", f"127.0.0.1:{service_port}", "--engine", f"http://127.0.0.1:{port}")
    flags += ("--disk-size", "256MiB")
    with (
        tempfile.TemporaryDirectory(prefix="tiffin-test-") as folder,
        Node(f"{folder}/socket", "--memory", "64MiB", "--disk", f"{folder}/disk", *flags) as node,
    ):
        save_tokenizer(f"{folder}/tokenizer")
        transfer = transfer_config(address=node.address, documents=True)
        with vllm_process(model, port, transfer, f"--tokenizer={folder}/tokenizer") as process:
            yield Server(process, port, node, service_port)


def vllm_process(model, port, transfer, *flags, **options):
    """`transfer` is the connector's configuration, or None. `flags` override the defaults."""
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--enforce-eager"]
    command += ["--host=127.0.0.1", f"--port={port}", "--enable-prompt-tokens-details"]
    command += ["--kv-transfer-config", json.dumps(transfer)] if transfer else []
    command += ["-cc", json.dumps(DEFAULTS["compilation_config"])]
    command += [f"--{name.replace('_', '-')}={DEFAULTS[name]}" for name in _FLAGS]
    # Development mode enables the route that resets the prefix cache.
    variables = {**os.environ, "VLLM_SERVER_DEV_MODE": "1"}
    return process_group([*command, *flags], env=variables, **options)


def wait_until_ready(process, port, route="/health"):
    deadline = time.monotonic() + 900
    while True:
        assert process.poll() is None
        assert time.monotonic() < deadline
        with contextlib.suppress(OSError):
            return fetch(port, route)
        time.sleep(0.5)


def save_tokenizer(folder):
    """Saves a tokenizer with one token for each character."""
    names = ["<|turn|>", *map(chr, range(1, VOCABULARY))]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<|turn|>", chat_template=_TEMPLATE
    ).save_pretrained(folder)
