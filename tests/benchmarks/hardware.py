"""On a CUDA machine: the `gpu` tests, then the overhead benchmark, then a verdict. Arguments go to the benchmark."""

import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.verdict import hardware


def main():
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device here, so there is nothing to check.")
    parts = {
        "the gpu tests": ["pytest", "--verbose", "test_gpu.py"],
        "the overhead targets": ["benchmarks.overhead", *sys.argv[1:]],
    }
    tests = Path(__file__).parents[1]
    failed = {name: subprocess.call([sys.executable, "-m", *words], cwd=tests) for name, words in parts.items()}
    print(f"\n{hardware()}")
    for name, status in failed.items():
        print(f"{'FAILED' if status else 'passed'}: {name}")
    sys.exit(any(failed.values()))


if __name__ == "__main__":
    main()
