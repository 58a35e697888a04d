"""Lets the CUDA wheel of vLLM run on a CPU. Put this package's parent folder on PYTHONPATH.

Only the attention kernel and the release of memory in a sleep are replaced. The scheduler and the
cache manager are vLLM's own, and so is the model runner, which is a thin subclass of the GPU's.
"""


def platform():
    return "cpu_shim.torch_platform.TorchCpuPlatform"


def inspect_models_here():
    """Inspect models in this process. vLLM would start a slow subprocess for each model class."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
