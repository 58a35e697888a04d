"""Real engines, whose tokens must be those of Transformers alone."""

import json
import shutil
import socket
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers

import tiffin
from engines import DEFAULTS, engine, process_group, transfer_config
from processes import ROOT, Node, eventually
from stitching import ask, check_documents, greedy, prompt
from tiny_models import tiny

pytestmark = pytest.mark.timeout(900)


def settled(node, objects):
    with tiffin.connect(node.address) as store:
        return eventually(lambda: store.stats()["objects"] >= objects)


def test_a_real_models_prompt_outlives_its_engine_and_its_node(folder):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = (ROOT / "examples" / "handbook.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(text)[:597]
    expected = greedy(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids
    )
    disk = ("--disk", folder / "disk", "--disk-size", "256MiB")
    with Node(folder / "socket", "--memory", "128MiB", *disk) as node:
        settings = {"address": node.address}
        with engine(name, settings) as first:
            assert first.generate([ids]) == [(expected, 0)]
            first.exit()
        with engine(name, settings) as second:
            assert second.generate([ids]) == [(expected, 592)]
            tiffin.connect(node.address).flush()
            node.kill()
            assert second.generate([ids]) == [(expected, 0)]
            node.start()
            assert second.generate([ids]) == [(expected, 592)]
            stats = tiffin.connect(node.address).stats()
            assert (stats["disk_hits"], stats["puts"]) == (37, 0)
            assert second.call("counter", "vllm:tiffin_loaded_bytes") == 2 * stats["hit_bytes"]


@pytest.mark.parametrize("model", ["llama", "gemma"])
def test_concurrent_requests_with_preemption(node, store, request, model):
    reference, path = request.getfixturevalue(model)
    prompts = [prompt(100, seed) for seed in range(4)]
    expected = [greedy(reference, ids, 70) for ids in prompts]
    # Room for all the prompts, but not for their answers.
    small = {"num_gpu_blocks_override": {"llama": 33, "gemma": 52}[model], "max_model_len": 256}
    with engine(path, {"address": node.address}, max_num_batched_tokens=128, **small) as tested:
        assert [answer for answer, _ in tested.generate(prompts, 70)] == expected
        assert tested.call("counter", "vllm:num_preemptions") > 0
        assert tested.call("counter", "vllm:tiffin_hit_tokens") > 0
        assert tested.generate(prompts, 70) == [(answer, 96) for answer in expected]
        # The next turn finds the answer too.
        turn = prompts[0] + expected[0] + prompt(5)
        assert tested.generate([turn]) == [(greedy(reference, turn), 160)]
        assert tested.call("counter", "vllm:tiffin_load_failures") == 0
        if model == "gemma":
            answer, ids, report = ask(tested, store, [], prompts[:2], [], mode="fast")
            assert (answer, report["mode"]) == (greedy(reference, ids), "exact")
            assert "leaves a window" in report["fallback"]


@pytest.mark.parametrize("parallel", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks(node, gemma, parallel):
    reference, path = gemma
    ids = prompt(300)
    with engine(path, {"address": node.address}, **{parallel: 2}) as tested:
        assert tested.generate([ids]) == [(greedy(reference, ids), 0)]
        assert settled(node, 2 * 2 * 18)
        assert tested.generate([ids]) == [(greedy(reference, ids), 288)]
    # On each rank, all blocks of the full layers and the last four of the sliding ones.
    assert tiffin.connect(node.address).stats()["hits"] == 2 * (18 + 4)


@pytest.mark.parametrize("parallel", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_documents_on_two_ranks_with_a_base_for_each_layer(node, store, gemma, parallel):
    reference, path = gemma
    options = {"enable_prefix_caching": True, "disable_hybrid_kv_cache_manager": True, parallel: 2}
    with engine(path, {"address": node.address}, **options) as tested:
        check_documents(tested, store, reference)


def test_scattered_pages_by_layer_a_damaged_disk_and_a_weight_update(folder, llama):
    reference, path = llama
    path = shutil.copytree(path, folder / "model")
    ids = prompt(130)
    disk = ("--disk", folder / "disk", "--disk-size", "16MiB")
    with (
        Node(folder / "socket", "--memory", "64MiB", *disk) as node,
        engine(
            str(path),
            {"address": node.address, "layerwise": True},
            {"VLLM_KV_CACHE_LAYOUT": "LHBNC"},
            enable_prefix_caching=True,
        ) as tested,
    ):
        expected = greedy(reference, ids)
        assert tested.generate([ids], 1) == [(expected[:1], 0)]
        assert settled(node, 8)
        assert tested.call("reset")
        assert tested.generate([ids]) == [(expected, 128)]

        tiffin.connect(node.address).flush()
        node.kill()
        with (folder / "disk" / "tiffin.payloads").open("r+b") as payloads:
            payloads.seek(4096 + 2 * 16384 + 5)
            payloads.write(b"damage")
        node.start()
        assert tested.call("reset")
        assert tested.generate([ids])[0][0] == expected
        assert tested.call("counter", "vllm:tiffin_load_failures") == 1

        updated = tiny("llama", seed=1, hidden_size=64, head_dim=32)
        updated.save_pretrained(path)
        tested.call("rpc", "reload_weights")
        assert tested.call("reset", reset_connector=True)
        assert tested.generate([ids]) == [(greedy(updated, ids), 0)]
        with tiffin.connect(node.address, timeout=60) as store:
            check_documents(tested, store, updated)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch(port, route, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{route}", data, {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return answer.read().decode()


def test_one_server_prefills_and_another_decodes(node, llama):
    reference, path = llama
    port, ids = free_port(), prompt(300)
    command = [
        Path(sys.executable).with_name("vllm"),
        "serve",
        path,
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    command += ["--kv-transfer-config", json.dumps(transfer_config(address=node.address))]
    command += [
        "--enforce-eager",
        "--skip-tokenizer-init",
        "-cc",
        json.dumps(DEFAULTS["compilation_config"]),
    ]
    for name in (
        "dtype",
        "max_model_len",
        "block_size",
        "max_num_seqs",
        "kv_cache_memory_bytes",
        "gpu_memory_utilization",
    ):
        command.append(f"--{name.replace('_', '-')}={DEFAULTS[name]}")
    with process_group(command) as server, engine(path, {"address": node.address}) as decoder:
        decoder.generate([prompt(5)])
        while server.poll() is None:
            try:
                fetch(port, "/health")
                break
            except OSError:
                time.sleep(0.5)
        wish = {
            "prompt": ids,
            "max_tokens": 1,
            "temperature": 0,
            "kv_transfer_params": {"do_remote_decode": True},
        }
        handoff = json.loads(fetch(port, "/v1/completions", wish))["kv_transfer_params"]
        assert decoder.generate([ids], **handoff)[0][0] == greedy(reference, ids)
        assert decoder.call("counter", "vllm:tiffin_loaded_bytes") == 18 * 16384

        def saved_bytes():
            lines = fetch(port, "/metrics").splitlines()
            return [
                float(line.split()[-1])
                for line in lines
                if line.startswith("vllm:tiffin_saved_bytes_total")
            ]

        assert eventually(lambda: saved_bytes() == [18 * 16384])
