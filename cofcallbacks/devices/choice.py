"""The one list of back ends, and the choice among them. A new vendor is one more entry here."""

from collections.abc import Sequence

import torch

from cofcallbacks.devices.base import Device, PeakOwner
from cofcallbacks.devices.cuda import Cuda
from cofcallbacks.devices.vendor import Vendor

VENDORS: tuple[Vendor, ...] = (Cuda(),)
# The real hardware's peaks are the process's, whichever object reads them.
_OF_THE_PROCESS = PeakOwner()


def vendor_of(kind: str) -> Vendor | None:
    return next((vendor for vendor in VENDORS if vendor.kind == kind), None)


def available_vendor(vendors: Sequence[Vendor] = VENDORS) -> Vendor | None:
    return next((vendor for vendor in vendors if vendor.is_available()), None)


def device_for(device: torch.device) -> Device:
    vendor = vendor_of(device.type)
    chosen = vendor.device(device.index) if vendor else Device(kind=device.type)
    chosen.peak_owner = _OF_THE_PROCESS
    return chosen


def in_use(vendors: Sequence[Vendor] = VENDORS) -> torch.device:
    """The accelerator on which this process has allocated memory, the current one first, or else the CPU.

    It starts no runtime and creates no context.
    """
    for vendor in vendors:
        if (current := vendor.current()) is not None:
            for index in (current, *range(vendor.count())):
                if vendor.has_used(index):
                    return torch.device(vendor.kind, index)
    return torch.device("cpu")


def gpus_of(model: torch.nn.Module) -> list[int]:
    """Those that hold its weights, as under a `device_map`, or that a DataParallel inside it copies them to."""
    return next(filter(None, (vendor.indices_of(model) for vendor in VENDORS)), [])
