"""A brief look into a forward pass, for what a script switches on only there."""

import contextlib
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import Embedding, EmbeddingBag, Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from cofcallbacks.patching import Patches
from cofcallbacks.probes import torch_private
from cofcallbacks.probes.settings import private as settings_private

# While the hook is there, every module's call takes torch's slow path.
_CALLS_MOST = 64
_MATRIX_SIZE, _TRIES = 128, 3


class Precision(NamedTuple):
    dtype: torch.dtype
    autocast: bool
    convolves: bool


class PassLook:
    """Through torch's global hook, which no copy or pickle of the model takes along."""

    def __init__(self) -> None:
        self.detects_anomalies = False
        self.ddp: weakref.ref[DistributedDataParallel] | None = None
        self.search_s: float | None = None
        self._weights: Counter[Precision] = Counter()
        self._calls_left = 0
        self._hook: RemovableHandle | None = None
        self._stop_listening: Callable[[], None] | None = None
        self._patches = Patches()

    def begin(self) -> None:
        self._weights, self._calls_left = Counter(), _CALLS_MOST
        self._hook = register_module_forward_pre_hook(self._see)
        self._stop_listening = torch_private.on_compile(self._make_way)
        settings_private.time_unused_search(self._patches, self._searched)

    def end(self) -> None:
        self._make_way()
        if self._stop_listening:
            self._stop_listening()
            self._stop_listening = None

    def precision(self) -> Precision | None:
        """That in which most of the weights were multiplied."""
        return max(self._weights, key=self._weights.__getitem__, default=None)

    def _searched(self, duration_s: float) -> None:
        """The shortest, since one pause of the process would pass for the cost of every step."""
        self.search_s = min(duration_s, self.search_s or duration_s)

    def _make_way(self, *details: object) -> None:
        """Dynamo would trace what we have put in."""
        self._unhook()
        self._patches.undo()

    def _unhook(self) -> None:
        if self._hook:
            self._hook.remove()

    def _see(self, module: Module, inputs: object) -> None:
        if torch.compiler.is_compiling():
            return
        self._calls_left -= 1
        if self._calls_left <= 0:
            self._unhook()
        # This runs inside the user's model, where nothing guards us, and a module may be of any kind.
        with contextlib.suppress(Exception):
            if torch.is_grad_enabled():
                self._note(module)

    def _note(self, module: Module) -> None:
        self.detects_anomalies |= torch.is_anomaly_enabled()
        if isinstance(module, DistributedDataParallel):
            self.ddp = weakref.ref(module)
        # Not `module.weight`, which a parametrization computes anew, and spectral norm with a side effect.
        weights = next(module.parameters(recurse=False), None)
        if weights is None or weights.dim() < 2 or isinstance(module, Embedding | EmbeddingBag):
            return
        if weights.is_floating_point():
            kind = weights.device.type
            autocast = torch.is_autocast_enabled(kind) and weights.dtype != torch.float64
            dtype = torch.get_autocast_dtype(kind) if autocast else weights.dtype
            self._weights[Precision(dtype, autocast, weights.dim() > 2)] += weights.numel()


def _products_s(dtype: torch.dtype) -> float:
    """Of a linear layer's forward and backward pass, whose layouts torch multiplies by different routines."""
    ones, times_s = torch.ones(_MATRIX_SIZE, _MATRIX_SIZE, dtype=dtype, device="cpu"), []
    for _ in range(_TRIES):
        start_s = time.perf_counter()
        for left, right in ((ones, ones.T), (ones, ones), (ones.T, ones)):
            torch.mm(left, right)
        times_s.append(time.perf_counter() - start_s)
    return min(times_s)


def slowdown_on_cpu(dtype: torch.dtype) -> float:
    """Against float32. Whether torch emulates a type depends on the CPU and on its own build, so only timing tells."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return round(_products_s(dtype) / _products_s(torch.float32), 1)
