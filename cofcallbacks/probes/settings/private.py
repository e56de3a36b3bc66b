"""The private parts of torch that show what its settings cost. tests/test_settings.py fails when one moves."""

import time
from collections.abc import Callable
from typing import Any, cast

import torch.fx.traceback
from torch.nn.parallel import DistributedDataParallel

from cofcallbacks.patching import Method, Patches


def time_anomaly_stacks(patches: Patches, took: Callable[[float], None]) -> None:
    """Under anomaly detection, and only then, autograd calls this function by name for each node that it makes."""
    format_stack: Callable[[], list[str]] = torch.fx.traceback.format_stack

    def timed_format_stack() -> list[str]:
        start_s = time.perf_counter()
        frames = format_stack()
        took(time.perf_counter() - start_s)
        # The stack that torch prints for a NaN must end in the user's line.
        return frames[:-1] if frames and "timed_format_stack" in frames[-1] else frames

    patches.put(torch.fx.traceback, "format_stack", timed_format_stack)


def unused_parameters_bytes(ddp: Any) -> int | None:
    """DDP samples its first ten steps, and every hundredth. Reading that takes no collective."""
    logged = ddp._get_ddp_logging_data() if getattr(ddp, "logger", None) else {}
    return cast("int | None", logged.get("unused_parameter_size"))


def time_unused_search(patches: Patches, took: Callable[[float], None]) -> None:
    """After each forward pass, DDP walks the graph from the outputs, and copies them."""
    post_forward: Method = DistributedDataParallel._post_forward

    def timed_post_forward(ddp: DistributedDataParallel, output: object) -> object:
        start_s = time.perf_counter()
        output = post_forward(ddp, output)
        if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
            took(time.perf_counter() - start_s)
        return output

    patches.put(DistributedDataParallel, "_post_forward", timed_post_forward)
