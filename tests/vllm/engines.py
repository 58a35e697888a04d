"""Runs real vLLM engines in subprocesses. Run as a script, this file is such a subprocess."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection

ON_GPU = os.environ.get("TIFFIN_TEST_GPU") == "1"
DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 1024,
    "block_size": 16,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.1,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "disable_log_stats": False,
    "compilation_config": {"custom_ops": ["none"]},
}


def transfer_config(**settings):
    # The failure policy is left out, since the connector must set it.
    return {
        "kv_connector": "TiffinConnector",
        "kv_connector_module_path": "tiffin.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": settings,
    }


@contextlib.contextmanager
def process_group(command, **options):
    """Kills the process and all its descendants on exit."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Engine:
    def __init__(self, process, channel):
        self._process, self._channel = process, channel

    def call(self, name, *arguments, **options):
        self._channel.send((name, arguments, options))
        return self._channel.recv()

    def generate(self, prompts, new_tokens=8, adapter=None, **transfer_params):
        """Returns each prompt's new tokens, and its number of cached tokens."""
        return self.call("generate", prompts, new_tokens, transfer_params, adapter)

    def exit(self):
        self._channel.close()
        assert self._process.wait(120) == 0


@contextlib.contextmanager
def engine(model, settings, environment=None, **options):
    ours, theirs = socket.socketpair()
    command = [sys.executable, __file__, str(theirs.fileno())]
    variables = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(environment or {})}
    with (
        process_group(command, pass_fds=[theirs.fileno()], env=variables) as process,
        Connection(ours.detach()) as channel,
    ):
        theirs.close()
        channel.send(
            {
                **DEFAULTS,
                "model": model,
                "kv_transfer_config": transfer_config(**settings),
                **options,
            }
        )
        yield Engine(process, channel)


def scale_embedding(model, token, factor):
    """Edit in place, as a trainer does. `model` may be a worker, which may lack the token's row."""
    model = model.get_model() if hasattr(model, "get_model") else model
    embedding = model.model.embed_tokens
    if hasattr(embedding, "weight") and getattr(embedding, "tp_rank", 0) == 0:
        embedding.weight.data[token] *= factor


def set_hook(worker, is_on):
    if is_on:
        worker.hook = worker.get_model().model.layers[0].mlp.register_forward_hook(lambda *_: None)
    else:
        worker.hook.remove()


def _serve(channel):
    import vllm

    llm = vllm.LLM(**channel.recv())

    drafts = []

    def run(prompts, new_tokens, transfer_params, adapter=None):
        sampling = vllm.SamplingParams(
            temperature=0,
            max_tokens=new_tokens,
            ignore_eos=True,
            detokenize=False,
            extra_args={"kv_transfer_params": transfer_params},
        )
        return llm.generate(
            [{"prompt_token_ids": ids} for ids in prompts],
            sampling,
            use_tqdm=False,
            lora_request=adapter,
        )

    def generate(*arguments):
        outputs = run(*arguments)
        return [(list(output.outputs[0].token_ids), output.num_cached_tokens) for output in outputs]

    def record_drafts(worker):
        speculator = worker.model_runner.speculator
        propose = speculator.propose

        def recorded(*arguments, **options):
            tokens = propose(*arguments, **options)
            drafts.append(tokens.tolist())
            return tokens

        speculator.propose = recorded

    def take_drafts():
        taken, drafts[:] = drafts[:], []
        return taken

    if llm.llm_engine.vllm_config.speculative_config is not None:
        llm.collective_rpc(record_drafts)

    def counter(name):
        return sum(metric.value for metric in llm.get_metrics() if metric.name == name)

    def directly(function, *arguments):
        """Access the worker without an RPC, as a trainer in the engine's process can."""
        return function(llm.llm_engine.model_executor.driver_worker, *arguments)

    calls = {
        "generate": generate,
        "prefill": lambda ids: run([ids], 1, {"do_remote_decode": True})[0].kv_transfer_params,
        "take_drafts": take_drafts,
        "counter": counter,
        "sleep": llm.sleep,
        "wake_up": llm.wake_up,
        "reset": llm.reset_prefix_cache,
        "directly": directly,
        "add_lora": llm.llm_engine.add_lora,
        "rpc": llm.collective_rpc,
    }
    with contextlib.suppress(EOFError):
        while True:
            name, arguments, options = channel.recv()
            channel.send(calls[name](*arguments, **options))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
