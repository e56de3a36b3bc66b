"""A vendor is one back end, and asking it what is in use changes nothing."""

import ast
import re

import torch
from support.commands import ROOT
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


def names_cuda(node):
    """As code does. Sentences, a trace's categories and nsys's flags are data."""
    if isinstance(node, ast.Attribute):
        return node.attr in ("cuda", "is_cuda") or node.attr.startswith("_cuda")
    if isinstance(node, ast.Import | ast.ImportFrom):
        return re.search(r"\bcuda\b", ast.unparse(node))
    return isinstance(node, ast.Constant) and re.fullmatch(r"(torch\.)?cuda(:\d*)?", str(node.value), re.IGNORECASE)


def test_only_the_back_end_and_the_list_of_back_ends_name_cuda():
    package = ROOT / "cofcallbacks"
    found = {
        (file.relative_to(package).as_posix(), ast.unparse(node))
        for file in package.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if names_cuda(node)
    }
    assert ("devices/cuda.py", "torch.cuda") in found
    assert [place for place in found if place[0] != "devices/cuda.py"] == [
        ("devices/choice.py", "from cofcallbacks.devices.cuda import Cuda")
    ]
