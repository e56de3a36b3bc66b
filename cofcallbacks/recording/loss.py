"""Notes each step's loss without a wait for the device, and says so once it is no longer finite."""

import math

from torch import Tensor

from cofcallbacks.devices.base import Device
from cofcallbacks.errors import log
from cofcallbacks.recording.entry import Entry
from cofcallbacks.schema import LOSS_CHECK_STEPS

# Half precision overflows now and then, and the run recovers.
_LOOKS_IN_A_ROW = 3


def check_loss(loss: object, step: Entry, device: Device) -> None:
    # Reading a subclass, such as a DTensor, may start a collective.
    if type(loss) is not Tensor or loss.numel() != 1 or not loss.is_floating_point():
        return
    if loss.is_cpu:
        _note(step, loss)
    elif step.step % LOSS_CHECK_STEPS == 0 and (copy := device.read_later(loss.detach())) is not None:
        step.on_settled += (lambda has_arrived: _note(step, copy) if has_arrived else None,)


def _note(step: Entry, loss: Tensor) -> None:
    value = loss.item()
    step.losses += (value,)
    if not math.isfinite(value):
        step.notes["non_finite"] = True


class Divergence:
    def __init__(self) -> None:
        self._since_step = self._looks = 0
        self._has_spoken = False

    def add(self, step: Entry) -> None:
        """One whose loss was looked at."""
        if "non_finite" not in step.notes:
            self._looks = 0
            return
        self._since_step, self._looks = self._since_step if self._looks else step.step, self._looks + 1
        if self._looks == _LOOKS_IN_A_ROW and not self._has_spoken:
            self._has_spoken = True
            log.warning("cofcallbacks: the loss has not been finite since step %d. Training goes on.", self._since_step)
