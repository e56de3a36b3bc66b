"""Gives a segment of its own to an error that ends a trainer's call before our recording begins, or after it ends.

Without one, the folder's earlier training would stand for this call, and read as completed.
"""

import traceback
from collections.abc import Callable

import torch.distributed as dist

from cofcallbacks.devices.base import Device
from cofcallbacks.errors import give_up
from cofcallbacks.recording.failure import is_recorded, status_of
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.recording import Recording
from cofcallbacks.schema import OTHER, STARTUP

_CLOSING_HOOKS = ("teardown", "on_train_end", "on_evaluate", "on_predict")


def record_failure(describe_job: Callable[[], Job], error: BaseException) -> None:
    try:
        # The parent of spawned workers is no rank, and only repeats their error.
        is_a_workers = type(error).__module__ == "torch.multiprocessing.spawn"
        if is_a_workers or is_recorded(error) or status_of(error) == "completed":
            return
        job = describe_job()
        if job.ranks > 1 and not dist.is_initialized():
            return
        job.device = Device(kind=job.device.kind)  # The error may have broken the GPU.
        was_closing = any(frame.f_code.co_name in _CLOSING_HOOKS for frame, _ in traceback.walk_tb(error.__traceback__))
        Recording(job, []).close(error, place=(0, OTHER if was_closing else STARTUP))
    except Exception as own_error:
        give_up("recording", own_error)
