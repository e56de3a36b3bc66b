"""On a CUDA machine, with no network: saves a small real record, runs the `gpu` tests, and measures the overhead."""

import argparse
import importlib.util
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.verdict import hardware

_NEEDED = ("torch", "lightning", "transformers", "accelerate", "duckdb", "pandas", "pynvml", "pytest", "hypothesis")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", nargs="?", type=Path, default="cof_runs/hardware", help="Where the record goes.")
    args, tests = parser.parse_args(), Path(__file__).parents[1]
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install them, or set PYTHON to another interpreter.")
    import torch

    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device here, so there is nothing to check.")
    parts = {
        f"a real record, in {args.record}": ["benchmarks.real_record", args.record],
        "the gpu tests": ["pytest", "-q", "--tb=short", "--disable-warnings", "-m", "gpu", *tests.glob("test_gpu*.py")],
        "the overhead": ["benchmarks.gpu_overhead"],
    }
    lines, failed = [hardware()], False
    for name, words in parts.items():
        start_s, status = time.monotonic(), subprocess.call([sys.executable, "-m", *words])
        lines.append(f"{'FAILED' if status else 'passed'} in {time.monotonic() - start_s:3.0f} s: {name}")
        failed |= bool(status)
    print("", *lines, sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
