"""Lets the CUDA wheel of vLLM run on a CPU. Put the folder above on PYTHONPATH.

Only the attention kernel is replaced. The scheduler, the cache manager and the model runner are
vLLM's own.
"""


def platform():
    return "cpu_shim.torch_platform.TorchCpuPlatform"
