"""Runs our commands, and reads what they leave behind."""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPT = [sys.executable, str(Path(__file__).with_name("script.py"))]
COF, COF_SWEEP = (str(Path(sys.executable).with_name(name)) for name in ("cof", "cof-sweep"))


def torchrun(ranks):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]


def run(*command, status=0, env=None, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=300, env=os.environ | (env or {}), **options
    )
    assert status is None or done.returncode == status, f"{done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def cof(*arguments, **options):
    return run(COF, *arguments, **options)


def python(code, *arguments, **options):
    Path("snippet.py").write_text(f"import sys\nsys.path.insert(0, {str(ROOT / 'tests')!r})\n{code}")
    return run(sys.executable, "snippet.py", *arguments, **options)


def refused(*command):
    """The one message of a command that must exit with 2."""
    done = run(*command, status=2)
    assert "Traceback" not in done.stderr
    return done.stderr


def write_json(path, value):
    Path(path).write_text(json.dumps(value))
    return path


def wait_until(condition, timeout_s=120):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "it never happened"
        time.sleep(0.02)
    return value


def scalars(folder):
    """Every TensorBoard scalar below a folder: values by step, by tag."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    found = defaultdict(dict)
    for file in sorted(Path(folder).rglob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    found[value.tag][event.step] = value.simple_value
    return dict(found)


def files_holding(folder, text, but=()):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name not in but)
    return [path for path in files if text.encode() in path.read_bytes()]
