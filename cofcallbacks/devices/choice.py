"""The back end for a torch device. A new vendor is one more entry here."""

from collections.abc import Callable

import torch

from cofcallbacks.devices import cuda
from cofcallbacks.devices.base import Device, PeakOwner

_BACK_ENDS: dict[str, Callable[[int | None], Device]] = {cuda.KIND: cuda.CudaDevice}
# The real hardware's peaks are the process's, whichever object reads them.
_OF_THE_PROCESS = PeakOwner()


def device_for(device: torch.device) -> Device:
    back_end = _BACK_ENDS.get(device.type)
    chosen = back_end(device.index) if back_end else Device(kind=device.type)
    chosen.peak_owner = _OF_THE_PROCESS
    return chosen
