"""`make bench-serving` compares vLLM on the CPU alone, with LMCache and with Tiffin.

Further arguments go to `tiffin bench serving`. Logs and saved runs go to build/bench-serving.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from engines import process_group, transfer_config
from processes import PROGRAM, ROOT
from servers import vllm_process, wait_until_ready
from tiffin.bench.figures import describe_machine
from tiffin.bench.node import free_port, running_node

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESULTS = ROOT / "build" / "bench-serving"
PEERS = ROOT / ".venv-peers"
STORE_GIB = 1
ENGINE_FLAGS = ("--max-model-len=2048", f"--kv-cache-memory-bytes={512 << 20}")
WORKLOAD = (
    *("--api=chat", "--workload=chat", "--requests=6", "--turns=2", "--passage-tokens=320"),
    *("--output-tokens=4", "--rate=0.25", "--settle=1"),
)
OPENING, CLOSING = "<!-- make bench-serving writes from here -->", "<!-- to here -->"
BENCH = (PROGRAM, "bench", "serving")


def log(stack, name):
    output = stack.enter_context((RESULTS / f"{name}.log").open("w"))
    return {"stdout": output, "stderr": subprocess.STDOUT}


def start(stack, context):
    """Send SIGTERM before SIGKILL at exit, or the process would leave files in /dev/shm."""
    process = stack.enter_context(context)

    @stack.callback
    def stop():
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)

    return process


def start_lmcache(stack, port, http_port):
    """Returns the LMCache server's process, and its connector's configuration."""
    (packages,) = PEERS.glob("lib/python*/site-packages")
    os.environ |= {"PEERS_PACKAGES": str(packages), "LMCACHE_TRACK_USAGE": "false"}
    command = [PEERS / "bin" / "lmcache", "server", "--eviction-policy=LRU"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += ["--http-host=127.0.0.1", f"--http-port={http_port}"]
    # With its default chunks of 256 tokens, LMCache would hit fewer tokens than Tiffin.
    command += [f"--l1-size-gb={STORE_GIB}", "--chunk-size=16", "--no-l1-use-lazy"]
    command += ["--supported-transfer-mode=auto", f"--shm-name=tiffin-bench-{os.getpid()}"]
    settings = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
    return start(stack, process_group(command, **log(stack, "lmcache-server"))), {
        "kv_connector": "BridgedConnector",
        "kv_connector_module_path": "lmcache_bridge",
        "kv_role": "kv_both",
        "kv_connector_extra_config": settings,
    }


def start_engines(stack):
    """Start the engines in parallel, and return their ports by name once all are ready."""
    print(f"Starting three engines; their logs are in {RESULTS}", file=sys.stderr)
    lmcache_port, lmcache_http_port, *ports = (free_port() for _ in range(5))
    server, lmcache = start_lmcache(stack, lmcache_port, lmcache_http_port)
    node = stack.enter_context(running_node(PROGRAM, STORE_GIB << 30))
    stores = {
        "recompute": None,
        "LMCache": lmcache,
        "Tiffin": transfer_config(address=node.address),
    }
    engines = {
        port: start(stack, vllm_process(MODEL, port, store, *ENGINE_FLAGS, **log(stack, name)))
        for (name, store), port in zip(stores.items(), ports, strict=True)
    }
    wait_until_ready(server, lmcache_http_port, "/healthcheck")
    for port, engine in engines.items():
        wait_until_ready(engine, port)
    return dict(zip(stores, ports, strict=True))


def measure(name, port, flags):
    """Returns the path of the saved run."""
    saved, has_store = RESULTS / f"{name}.json", name != "recompute"
    # Without a store, the cold phase would only repeat the warm one.
    phases = "cold,warm" if has_store else "warm,uncached"
    command = [*BENCH, f"--url=http://127.0.0.1:{port}", f"--name={name}", f"--phases={phases}"]
    subprocess.run([*command, f"--save={saved}", *flags], stdout=sys.stderr, check=True)
    if has_store and not json.loads(saved.read_text())["figures"][-1]["store_hit_ratio"]:
        sys.exit(f"{name} served nothing when warm, so it is not set up right; see {RESULTS}")
    return saved


def write_between_markers(page, text):
    before, _, rest = page.read_text().partition(OPENING)
    page.write_text(f"{before}{OPENING}\n\n{text}\n{rest[rest.index(CLOSING) :]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--page", type=Path, help="a page of the manual that is to get the table")
    arguments, further = parser.parse_known_args()
    if arguments.page and CLOSING not in arguments.page.read_text().partition(OPENING)[2]:
        parser.error(f"{arguments.page} needs the lines {OPENING} and {CLOSING}")
    flags = [*WORKLOAD, *further]
    RESULTS.mkdir(parents=True, exist_ok=True)
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "PYTHONDONTWRITEBYTECODE": ""}
    with contextlib.ExitStack() as stack:
        saved = [measure(name, port, flags) for name, port in start_engines(stack).items()]
    table = subprocess.check_output([*BENCH, "--compare", *saved], text=True)
    text = f"{describe_machine()}, with `{shlex.join(flags)}`.\n\n{table}"
    print(text, end="")
    if arguments.page:
        write_between_markers(arguments.page, text)


if __name__ == "__main__":
    # The engines are in process groups of their own, so they must be ended from here.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
