"""Runs two `vllm serve` engines, each on its own node of a cluster, and `vllm-router` in front."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from clusters import Cluster, free_port
from engines import process_group, transfer_config
from servers import fetch, save_tokenizer, vllm_process, wait_until_ready

MODEL = "tiny"


def samples(port, name):
    """The samples of one Prometheus metric."""
    families = text_string_to_metric_families(fetch(port, "/metrics"))
    return [sample for family in families for sample in family.samples if sample.name == name]


class _Api:
    """The OpenAI routes of an engine or a router. Both methods return the response."""

    port: int

    def complete(self, prompt, **fields):
        return self._post("/v1/completions", prompt=prompt, **fields)

    def chat(self, text, **fields):
        messages = [{"role": "user", "content": text}]
        return self._post("/v1/chat/completions", messages=messages, **fields)

    def _post(self, route, **fields):
        body = {"model": MODEL, "max_tokens": 1, "temperature": 0, **fields}
        return json.loads(fetch(self.port, route, body))


class Engine(_Api):
    """`store` is a client of the engine's `node`. The engine's ports survive a restart."""

    def __init__(self, model, node, store, flags, settings, output):
        self.node, self.store = node, store
        self.port, self.events_port, self.replay_port = free_port(), free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        events = {
            "enable_kv_cache_events": True,
            # vLLM binds only an endpoint with "*" or "::", and this one is 127.0.0.1.
            "endpoint": f"tcp://[::ffff:127.0.0.1]:{self.events_port}",
            "replay_endpoint": f"tcp://127.0.0.1:{self.replay_port}",
        }
        self._arguments = (
            *(model, self.port, transfer_config(**{"address": node.address, **settings})),
            *(f"--served-model-name={MODEL}", "--enable-scale-out"),
            *(f"--kv-events-config={json.dumps(events)}", *flags),
        )
        self._output = output
        self._running = contextlib.ExitStack()

    def start(self):
        """Does not wait, so that engines can start in parallel."""
        starting = vllm_process(*self._arguments, stdout=self._output, stderr=self._output)
        self.process = self._running.enter_context(starting)

    def wait_until_ready(self):
        wait_until_ready(self.process, self.port)

    def kill(self):
        self._running.close()

    def counter(self, name):
        return sum(sample.value for sample in samples(self.port, name))


class Router(_Api):
    def __init__(self):
        self.port, self.metrics_port = free_port(), free_port()

    def hits(self):
        """For how many requests it knew of an engine with some of the prompt."""
        lookups = samples(self.metrics_port, "vllm_router_kv_placement_lookups_total")
        return sum(sample.value for sample in lookups if sample.labels["result"] == "hit")


class Fleet:
    def __init__(self, cluster, engines, output):
        self.cluster, self.engines, self._output = cluster, engines, output

    def requests(self):
        """How many completion and chat requests each engine has answered or refused."""
        return [
            sum(
                int(sample.value)
                for sample in samples(engine.port, "http_requests_total")
                if sample.labels["handler"].endswith("completions")
            )
            for engine in self.engines
        ]

    @contextlib.contextmanager
    def router(self, policy="kv_aware"):
        """Starts a router with the flags of docs/guides/routing.md."""
        router = Router()
        command = [Path(sys.executable).with_name("vllm-router"), f"--policy={policy}"]
        command += ["--host=127.0.0.1", f"--port={router.port}", "--log-level=error"]
        command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={router.metrics_port}"]
        command += ["--worker-urls", *(engine.url for engine in self.engines)]
        if policy == "kv_aware":
            command += [f"--kv-event-model={MODEL}", "--kv-event-block-size=16"]
            command += ["--kv-penalty-disk=0.7", "--kv-penalty-external=0.3"]
            for engine in self.engines:
                source = f"{engine.url}=tcp://127.0.0.1"
                command += [f"--kv-event-source={source}:{engine.events_port}"]
                command += [f"--kv-event-replay-source={source}:{engine.replay_port}"]
        with process_group(command, stdout=self._output, stderr=self._output) as process:
            wait_until_ready(process, router.port)
            yield router


@contextlib.contextmanager
def running_fleet(
    model, node_flags=(), engine_flags=(), settings=None, memory="64MiB", disk="256MiB", output=None
):
    """`settings` are the connector's. `output` is a file for the engines' and routers' logs."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tiffin-test-")))
        save_tokenizer(folder / "tokenizer")
        (folder / "token").write_text("a token")
        cluster = stack.enter_context(Cluster(folder))
        cluster.start(2, "--token-file", folder / "token", *node_flags, memory=memory, disk=disk)
        flags = (f"--tokenizer={folder}/tokenizer", *engine_flags)
        engines = [
            Engine(model, node, store, flags, settings or {}, output)
            for node, store in zip(cluster.nodes, cluster.stores, strict=True)
        ]
        for engine in engines:
            stack.callback(engine.kill)
            engine.start()
        for engine in engines:
            engine.wait_until_ready()
        yield Fleet(cluster, engines, output)


@pytest.fixture(scope="module")
def fleet(llama, fleet_options):
    """The test module defines `fleet_options`, a dict of arguments for `running_fleet`."""
    with running_fleet(llama[1], **fleet_options) as running:
        yield running
