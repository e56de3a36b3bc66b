"""The environment report: the machine, the packages and torch's own account."""

import importlib.metadata
import os
from datetime import datetime
from typing import Any, TextIO

from cofcallbacks.devices.environment import PACKAGES, quick_environment
from cofcallbacks.masking import known_secrets, mask_text


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _node_count() -> int:
    variables = os.environ
    ranks, local_ranks = variables.get("WORLD_SIZE", ""), variables.get("LOCAL_WORLD_SIZE", "")
    if ranks.isdecimal() and local_ranks.isdecimal() and int(local_ranks):
        return max(1, int(ranks) // int(local_ranks))
    nodes = variables.get("SLURM_NNODES", "")
    return int(nodes) if nodes.isdecimal() else 1


def full_environment() -> dict[str, Any]:
    from torch.utils.collect_env import get_pretty_env_info

    from cofcallbacks.devices.choice import available_vendor

    vendor = available_vendor()
    gpus, local_ranks = vendor.count() if vendor else 0, os.environ.get("LOCAL_WORLD_SIZE", "")
    return {
        "created": datetime.now().astimezone().isoformat(" ", "seconds"),
        **quick_environment(),
        "packages": {package: version for package in PACKAGES if (version := _installed_version(package))},
        "node_world_size": _node_count(),
        "accelerator_model_name": vendor.device(None).name if vendor else None,
        "accelerators_per_node": int(local_ranks) if gpus and local_ranks.isdecimal() else gpus,
        "cuda_device_count": gpus,
        "torch_report": mask_text(get_pretty_env_info(), known_secrets()),
    }


def print_env(file: TextIO | None = None) -> None:
    """Print torch's own report, then the machine, the packages, the git commit and the variables that bear on speed."""
    facts = full_environment()
    lines = [f"Environment report, {facts.pop('created')}", "", facts.pop("torch_report"), ""]
    for name, value in facts.items():
        if isinstance(value, dict):
            lines += [f"{name}:", *(f"  {key}: {item}" for key, item in value.items())]
        else:
            lines.append(f"{name}: {' '.join(value) if isinstance(value, list) else value}")
    print("\n".join(lines), file=file)
