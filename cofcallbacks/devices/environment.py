"""The quick part of the environment report, which every manifest holds. It imports nothing heavy."""

import functools
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

from cofcallbacks.masking import known_secrets, mask, mask_command
from cofcallbacks.schema import VERSION

PACKAGES = ("torch", "lightning", "pytorch_lightning", "transformers", "accelerate", "peft", "trl", "deepspeed")

# Only what bears on speed or on the distributed set-up.
_ALLOWED_VARIABLES = re.compile(
    r"(CUDA|CUBLAS|CUDNN|NCCL|GLOO|TORCH|PYTORCH|TORCHINDUCTOR|OMP|MKL|OPENBLAS|MALLOC)_\w+"
    r"|SLURM_(JOB_ID|JOB_PARTITION|NNODES|NTASKS|CPUS_PER_TASK)|(LOCAL_)?WORLD_SIZE|TOKENIZERS_PARALLELISM|LD_PRELOAD"
    r"|SLURM_RESTART_COUNT|TORCHELASTIC_(RUN_ID|RESTART_COUNT)"
)


def _git(*arguments: str) -> str | None:
    script = Path(sys.argv[0]) if sys.argv else Path()
    folder = script.parent if script.suffix == ".py" and script.is_file() else Path()
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=2, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout).strip()


@functools.cache
def _git_state() -> dict[str, str | None]:
    commit = _git("rev-parse", "HEAD")
    return {"git_commit": commit, "git_url": mask(commit and _git("config", "--get", "remote.origin.url"))}


@functools.cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"^model name\s*: (.+)$", info.read_text(), re.MULTILINE) if info.exists() else []
    return str(names[0]) if names else platform.machine()


def quick_environment() -> dict[str, Any]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in PACKAGES}
    return {
        "cofcallbacks_version": VERSION,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "host": platform.node(),
        "host_processor_name": _processor(),
        "host_processor_cores": psutil.cpu_count(logical=False),
        "usable_cpus": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "packages": {name: str(version) for name, version in loaded.items() if version},
        **_git_state(),
        "command": mask_command(sys.argv, known_secrets()),
        "variables": mask({name: value for name, value in os.environ.items() if _ALLOWED_VARIABLES.fullmatch(name)}),
    }
