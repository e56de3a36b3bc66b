"""Notes the steps whose loss is no longer finite, without a wait for the device."""

import math

from torch import Tensor

from cofcallbacks.devices.base import Device
from cofcallbacks.recording.entry import Entry
from cofcallbacks.schema import LOSS_CHECK_STEPS


def check_loss(loss: object, step: Entry, device: Device) -> None:
    # Reading a subclass, such as a DTensor, may start a collective.
    if type(loss) is not Tensor or loss.numel() != 1 or not loss.is_floating_point():
        return
    if loss.is_cpu:
        _note(step, loss)
    elif step.step % LOSS_CHECK_STEPS == 0 and (copy := device.read_later(loss.detach())) is not None:
        step.on_settled += (lambda has_arrived: _note(step, copy) if has_arrived else None,)


def _note(step: Entry, loss: Tensor) -> None:
    if not math.isfinite(loss.item()):
        step.notes["non_finite"] = True
