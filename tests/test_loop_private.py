"""Each private name that following a loop needs. A failure here names what has moved."""

import functools
import importlib
import importlib.util

import pytest
import torch
from support import planted
from torch import nn

from cofcallbacks.adapters.loop import private
from cofcallbacks.adapters.loop.targets import TARGETS
from cofcallbacks.probes.torch_private import has_compiled

pytestmark = pytest.mark.trainer


@pytest.mark.recent_torch
@pytest.mark.parametrize("name", TARGETS)
def test_each_function_that_marks_a_phase(name):
    if not importlib.util.find_spec(name.partition(".")[0]):
        pytest.skip("not installed")
    for path in TARGETS[name]:
        assert callable(functools.reduce(getattr, path.split("."), importlib.import_module(name)))


def test_a_modules_call_asks_for_the_attribute_and_only_that_call_gets_ours():
    class Layer(nn.Identity):
        pass

    setattr(Layer, private.CALL_IN_PLACE, private.ModelCalls(lambda module, call: lambda x: call(x) + 1))
    assert (Layer()(1), getattr(Layer(), private.CALL_IN_PLACE)) == (2, None)


def test_the_classes_that_dynamo_never_asks():
    class Own(nn.Module):
        def __call__(self):
            pass

    assert [kind in private.classes_that_dynamo_never_asks() for kind in (nn.Linear, Own)] == [True, False]
    torch.compiler.reset()
    assert not has_compiled()
    compiled = torch.compile(layer := nn.Linear(1, 1), backend="eager")
    compiled(torch.ones(1))
    assert has_compiled()
    assert private.unwrapped(nn.DataParallel(compiled)) is layer
    assert type(compiled) in private.classes_that_dynamo_never_asks()


def test_the_depth_of_an_optimizers_step():
    depths = []
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)
    optimizer.step(lambda: depths.append(private.optimizer_steps_under_way()))
    assert (depths, private.optimizer_steps_under_way()) == ([1], 0)


def test_whose_model_it_is():
    from accelerate import Accelerator
    from lightning.fabric import Fabric

    first, second = (Fabric(accelerator="cpu", plugins=planted.no_mpi("lightning.fabric")) for _ in range(2))
    model = first.setup(layer := nn.Linear(1, 1))
    assert [private.is_set_up_by(fabric, model) for fabric in (first, second)] == [True, False]
    assert private.unwrapped(model) is layer
    accelerator = Accelerator(cpu=True)
    assert private.prepared_models(accelerator) == [accelerator.prepare(layer)]
