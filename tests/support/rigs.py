"""The real GPU and the simulated one behind the same few calls, so that one test body runs on both."""

import functools
import time
import weakref
from typing import ClassVar

import torch

from cofcallbacks.devices.cuda import CudaDevice
from support import planted
from support.records import Loop
from support.simulated import Gpu


@functools.cache
def _cycles_per_s():
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):  # The first raises the clock.
        first.record()
        torch.cuda._sleep(300_000_000)
        last.record()
        last.synchronize()
    return 300_000_000 / first.elapsed_time(last) * 1000


class Real:
    is_real, kind, compiler, cuda = True, "cuda", "inductor", torch.cuda
    now_s, sleep = staticmethod(time.perf_counter), staticmethod(time.sleep)
    options: ClassVar = {"lightning": {"accelerator": "gpu", "devices": 1}, "transformers": {"use_cpu": False}}

    def __init__(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # transformers would use DataParallel.
        _cycles_per_s()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def device(self):
        return CudaDevice(0)

    def busy(self, device_s):
        torch.cuda._sleep(int(device_s * _cycles_per_s()))

    def allocate(self, size_bytes):
        return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")

    def hold(self, module, size_bytes):
        """As weights, which the trainer moves."""
        module.register_buffer("ballast", self.allocate(size_bytes), persistent=False)

    def loop(self, *callbacks, **job):
        return Loop(*callbacks, device=self.device(), tensor_kind="cuda", **job)

    def trainer_options(self, framework):
        return self.options[framework]

    def train(self, framework, callbacks, plant, **options):
        return planted.train(framework, callbacks, plant, **self.options[framework] | options)


class _Block:
    pass


class Simulated:
    """Real trainers run on the CPU, and do to the simulated GPU what they would do to a real one."""

    is_real, kind, compiler = False, "cpu", "eager"
    options: ClassVar = {"lightning": {}, "transformers": {}}

    def __init__(self, monkeypatch, gpu=None):
        self.cuda = gpu or Gpu()
        self.now_s, self.sleep = self.cuda.clock, self.cuda.clock.sleep
        self._weights = []
        for adapter in ("lightning.job", "hf.job"):
            monkeypatch.setattr(f"cofcallbacks.adapters.{adapter}.device_for", lambda device: self.cuda.device())

    def device(self):
        return self.cuda.device()

    def busy(self, device_s):
        self.cuda.launch(device_s, 0.0001)

    def allocate(self, size_bytes):
        card = self.cuda.cards[self.cuda.index]
        if size_bytes > card.properties.total_memory - card.allocated:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        card.allocate(size_bytes)
        block = _Block()
        weakref.finalize(block, card.allocate, -size_bytes)
        return block

    def hold(self, module, size_bytes):
        self._weights.append(self.allocate(size_bytes))

    def loop(self, *callbacks, **job):
        return Loop(*callbacks, device=self.device(), **job)

    def trainer_options(self, framework):
        if framework == "transformers":
            return {}
        from lightning.pytorch.accelerators import CPUAccelerator

        rig = self

        class Accelerator(CPUAccelerator):
            def teardown(self):
                """Before the callbacks' teardown, the model goes to the host and the cache is emptied."""
                rig._weights.clear()
                rig.cuda.empty_cache()

        return {"accelerator": Accelerator(), "devices": 1}

    def train(self, framework, callbacks, plant, **options):
        if framework == "transformers":
            callbacks = [*callbacks, self._nan_check()]
        return planted.train(framework, callbacks, plant, **self.trainer_options(framework) | options)

    def _nan_check(self):
        from transformers import TrainerCallback

        rig = self

        class NanCheck(TrainerCallback):
            """The Trainer reads the loss on the host after every micro-batch."""

            def on_substep_end(self, *args, **kwargs):
                rig.cuda.synchronize()

            on_pre_optimizer_step = on_substep_end

        return NanCheck()
