"""A CPU worker that runs the GPU worker's sleep code, since vLLM's CPU worker ignores a sleep."""

from unittest import mock

import torch
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker


class DiscardedCache:
    """Replaces the sleep allocator: discarded tensors keep their addresses and lose their data."""

    def __init__(self, runner):
        self._runner = runner

    def suspend(self, discardable):
        for tensor in self._runner.kv_caches:
            tensor.normal_()
        for weight in self._runner.get_model().parameters():
            if weight.untyped_storage().data_ptr() in discardable:
                weight.zero_()

    def resume(self, tags):
        pass


class SleepingCpuWorker(CPUWorker):
    @property
    def sleep_mode_backend(self):
        return DiscardedCache(self.model_runner)

    @torch.inference_mode()
    def sleep(self, level=1):
        # `sleep` asserts that free memory has not shrunk, which here depends on other processes.
        with mock.patch.object(torch.accelerator, "get_memory_info", return_value=(0, 0)):
            Worker.sleep(self, level)

    def wake_up(self, tags=None):
        Worker.wake_up(self, tags)
