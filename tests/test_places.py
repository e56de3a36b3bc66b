"""Reading a stack for the user's line, the call beneath it, and its kind of work."""

import copy
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch

from cofcallbacks.recording.recording import Recording
from cofcallbacks.sampling.frame import Frame
from cofcallbacks.sampling.places import Reader

SOURCE = """\
import math, time
import numpy as np
import torch.nn.functional as F
from gc import collect
time.sleep(1)
collect()
y = F.softmax(x, -1)
y = (q @ k.T) / math.sqrt(8)
total += loss.item()
order = np.argsort(scores)
for i in range(len(x)):
    y[i] = F.relu(x[i])
for layer in self.layers:
    x = layer(x)
for batch in loader:
    loss = F.mse_loss(batch, batch)
    loss.backward()
y = [F.relu(row) for row in x]
for layer in layers:
    x = layer(x)
for i in range(3):
    x = layers[i](x)
"""
SITE = "/venv/lib/python3.11/site-packages"


@pytest.fixture
def script():
    Path("job.py").write_text(SOURCE)
    return str(Path("job.py").absolute())


def frame_in(function):
    code = inspect.unwrap(function).__code__
    return Frame(code.co_filename, code.co_firstlineno, code.co_name)


@pytest.mark.parametrize(
    ("line", "on_device", "call", "work"),
    [
        (5, False, "time.sleep", "library"),
        (6, False, "gc.collect", "library"),
        (7, False, "torch.nn.functional.softmax", None),
        (8, False, None, None),
        (9, False, None, None),
        (9, True, ".item", "wait"),
        (10, False, "numpy.argsort", "library"),
        (12, False, "torch.nn.functional.relu", "loop"),
        (14, False, None, None),
        (16, False, "torch.nn.functional.mse_loss", None),
        (18, False, "torch.nn.functional.relu", "loop"),
        (20, False, None, None),
        (22, False, None, None),
        (99, False, None, None),
    ],
)
def test_a_compiled_function_is_named_from_the_lines_text(script, line, on_device, call, work):
    own = Frame(script, line, "<module>")
    assert Reader(on_device=on_device).read((own,))[1:] == (own, call, work)


@pytest.mark.parametrize(
    ("beneath", "call", "work"),
    [
        ([torch.nn.Module.__call__, torch.nn.Linear.forward], "torch.nn.modules.linear.forward", "model"),
        ([torch.Tensor.backward], "torch._tensor.backward", "model"),
        ([Recording.guard, copy.deepcopy], "copy.deepcopy", "trainer"),
        ([torch.save], "torch.serialization.save", "library"),
        ([copy.deepcopy], "copy.deepcopy", "library"),
        ([np.loadtxt], "numpy.lib._npyio_impl.loadtxt", "library"),
        ([torch.distributed.barrier], "torch.distributed.distributed_c10d.barrier", "wait"),
    ],
)
def test_the_call_beneath_the_line(script, beneath, call, work):
    own = Frame(script, 14, "forward")
    stack = (Frame(script, 1, "<module>"), own, *map(frame_in, beneath))
    assert Reader().read(stack) == (stack, own, call, work)


def test_the_line_that_starts_a_trainer_is_no_cause_and_an_import_is_cut_short(script):
    own, fit = Frame(script, 1, "<module>"), Frame(f"{SITE}/lightning/pytorch/trainer/trainer.py", 1, "fit")
    assert Reader().read((own, fit)).work == "trainer"
    loading = Frame("<frozen importlib._bootstrap>", 1, "_find_and_load")
    assert Reader().read((own, loading, fit, loading)) == ((own, loading), own, "import", "import")


def test_an_installed_package_is_the_users_where_the_model_is_from_it():
    stack = (Frame(f"{SITE}/mine/model.py", 3, "forward"), Frame(f"{SITE}/torch/nn/functional.py", 1, "relu"))
    assert Reader().read(stack).own is None
    assert Reader(["mine.model"]).read(stack).own == stack[0]


def test_a_source_that_no_longer_parses_still_gives_the_line(script):
    Path(script).write_text("def (")
    assert Reader().read((Frame(script, 1, "f"),))[1:] == (Frame(script, 1, "f"), None, None)
