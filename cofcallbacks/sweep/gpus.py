"""Shares this machine's GPUs out among parallel runs."""

import itertools
import os
import re
from collections.abc import Mapping

from cofcallbacks.devices.sensor import sysfs
from cofcallbacks.errors import InputError, Unavailable, log

_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def _entries(listed: str) -> list[str]:
    """They are opaque: indices, UUIDs or MIG slices. The driver stops at the first invalid one."""
    return list(itertools.takewhile(lambda entry: entry not in ("", "-1"), map(str.strip, listed.split(","))))


def _nvidia_gpus() -> int:
    """NVML also counts those that we may not open, and CUDA leaves them out of its numbering."""
    from cofcallbacks.devices import nvml

    def opens(index: int) -> bool:
        try:
            nvml.gpu_at(index)
        except Unavailable:
            return False
        return True

    try:
        return sum(map(opens, range(nvml.gpu_count())))
    except Unavailable:
        return 0


def _amd_gpus() -> int:
    """The kernel lists the CPUs among them, without SIMD units, and refuses to describe a GPU that we may not use."""
    count = 0
    for properties in sysfs().glob("class/kfd/kfd/topology/nodes/*/properties"):
        try:
            count += bool(re.search(r"^simd_count [1-9]", properties.read_text(), re.MULTILINE))
        except OSError:
            continue
    return count


def _visible(env: Mapping[str, str]) -> tuple[list[str], list[str], dict[str, str]]:
    """The GPUs, the variables that pick from them, and what else must be set for that."""
    amd = _amd_gpus()
    # ROCm obeys its own variable before CUDA's, and both count within what ROCR_VISIBLE_DEVICES leaves.
    pickers = [_HIP, _CUDA] if amd or _HIP in env else [_CUDA]
    if given := next((name for name in pickers if name in env), None):
        return _entries(env[given]), pickers, {}
    if count := _nvidia_gpus():
        # Indices, since DeepSpeed's launcher and Zeus take no UUIDs. This order is NVML's, so both mean the same card.
        return list(map(str, range(count))), [_CUDA], {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return list(map(str, range(len(_entries(env[_ROCR])) if _ROCR in env else amd))), [_HIP, _CUDA], {}


def slot_environments(jobs: int, grid_env: dict[str, str]) -> list[dict[str, str]]:
    """What sets each of the parallel runs apart."""
    if jobs == 1:
        return [{}]
    gpus, pickers, order = _visible(os.environ | grid_env)
    if not gpus:
        log.warning("No NVIDIA or AMD GPU is visible, so %d runs at once will share this machine's processors.", jobs)
        return [{"COF_SHARED_HOST": "1"} for _ in range(jobs)]
    if len(gpus) < jobs:
        raise InputError(
            f"--jobs {jobs} needs a GPU for each run, and {len(gpus)} {'is' if len(gpus) == 1 else 'are'} visible. "
            f"Lower --jobs, or run on the CPU with an empty {pickers[0]}."
        )
    each = len(gpus) // jobs
    shares = (",".join(gpus[slot * each : (slot + 1) * each]) for slot in range(jobs))
    return [{"COF_SHARED_HOST": "1", **order, **dict.fromkeys(pickers, share)} for share in shares]
