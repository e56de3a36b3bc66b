"""A vendor is one back end, and asking it what is in use changes nothing."""

import torch
from support.simulated import Gpu

from cofcallbacks.devices.choice import in_use
from cofcallbacks.devices.cuda import Cuda


def test_the_device_in_use_is_one_with_memory_and_the_current_one_first():
    gpu = Gpu(others=[Gpu(), Gpu()])
    vendors = [Cuda(gpu)]
    assert (in_use(vendors), gpu.is_initialized()) == (torch.device("cpu"), False)
    gpu.cards[1].allocate(8)
    assert in_use(vendors) == torch.device("cuda", 1)
    gpu.set_device(2)
    gpu.cards[2].allocate(8)
    gpu.cards[2].allocate(-8)
    gpu.empty_cache()
    assert in_use(vendors) == torch.device("cuda", 2)
    vendors[0].wait_for(range(3))
    assert not gpu.has_context
