import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.update(
    COF_STRICT="1",
    COF_SWEEP_BUSY_LIMIT="1",  # Tests run side by side, which a sweep would take for a disturbance.
    OMP_NUM_THREADS="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ALLOW_FILE_STORE="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo",
    MASTER_ADDR="127.0.0.1",
)

# A job in the background inherits Ctrl-C as ignored, and would pass that on to the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    import torch

    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("recent_torch") and torch.__version__ < "2.13":
            item.add_marker(pytest.mark.skip(reason="needs torch 2.13"))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """Each test runs in its own folder, sees no real CPU sensor, and must leave nothing of ours running."""
    from cofcallbacks.recording.recording import under_way

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COF_SYSFS", str(tmp_path / "sys"))
    yield
    if (dynamo := sys.modules.get("torch._dynamo.eval_frame")) and dynamo.cached_backends:
        sys.modules["torch"].compiler.reset()  # Before torch 2.6, FLOPs cannot be counted once anything is compiled.
    left = list(under_way)
    for recording in left:
        recording.close()
    writers = [thread for thread in threading.enumerate() if thread.name == "cof-writer"]
    hosts = [thread for thread in threading.enumerate() if thread.name == "cof-host"]
    for thread in (*writers, *hosts):  # After a quick call, they end at their next flush or window.
        thread.join(10)
    assert not left
    assert not [thread for thread in writers if thread.is_alive()]


@pytest.fixture
def lenient(monkeypatch):
    """As users run it: a fault of ours warns, and does not raise."""
    monkeypatch.delenv("COF_STRICT")


@pytest.fixture
def no_collections():
    """A collection in pytest's large heap is a real stall, and runs other code's callbacks and finalizers."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["lightning", "transformers"])
def framework(request):
    return request.param


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    from support import rigs

    return (rigs.Real if request.param == "real" else rigs.Simulated)(monkeypatch)


@pytest.fixture
def shared_data():
    if not os.environ.get("COF_TEST_DATA"):
        pytest.skip("COF_TEST_DATA does not name the folder of real traces and energy logs; see docs/development.md")
    return Path(os.environ["COF_TEST_DATA"])


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = Path(__file__).parent / "support/nvml_stand_in.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-o", library, source], check=True)
    return library


@pytest.fixture
def nvml(nvml_library):
    import torch
    from support.sensors import NvmlStandIn

    if torch.cuda.is_available():
        pytest.skip("the real driver would answer in place of the stand-in")
    stand_in = NvmlStandIn(nvml_library)
    yield stand_in
    stand_in.set(gpus=0)
