"""Runs a sweep's runs on this machine."""

import os
import re
import socket
import subprocess
from collections import deque
from collections.abc import Generator, Sequence
from pathlib import Path

from cofcallbacks.capture.processes import adopt_orphans, end_descendants, reap_orphans
from cofcallbacks.sweep import folder, supervisor
from cofcallbacks.sweep.plan import RunSpec

# With these a trainer would take itself for one rank of the job that launched the sweep.
_FOREIGN_SET_UP = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|(TORCHELASTIC|PET|PMIX?|MV2_COMM)_\w+"
    r"|OMPI_COMM_WORLD_\w+|ACCELERATE_USE_(FSDP|DEEPSPEED|MEGATRON_LM)"
    r"|SLURM_(NTASKS|NTASKS_PER_NODE|NPROCS|PROCID|LOCALID|NODEID|STEP\w*)"
)


def clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _FOREIGN_SET_UP.fullmatch(name)}


def _free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def run_locally(specs: Sequence[RunSpec], output: Path, slots: list[dict[str, str]]) -> Generator[RunSpec, None, None]:
    """Each run as it ends. Closing the generator ends the runs that are under way."""
    waiting, free = deque(specs), deque(slots)
    running: dict[subprocess.Popen[bytes], tuple[RunSpec, dict[str, str]]] = {}
    adopt_orphans()
    try:
        while waiting or running:
            while waiting and free:
                spec, slot = waiting.popleft(), free.popleft()
                # Parallel torchruns would all take port 29500.
                port = {"PET_MASTER_PORT": _free_port()} if len(slots) > 1 else {}
                run = folder.run_dir(output, spec.id)
                folder.prepare_run(run, spec)
                folder.set_result_aside(run)
                folder.append_history(output, spec, "started")
                placed = RunSpec(**{**vars(spec), "env": port | spec.env | slot})
                running[supervisor.start(placed, run, clean_environment())] = (spec, slot)
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            reap_orphans([process.pid for process in running])
            for process in [process for process in running if process.poll() is not None]:
                spec, slot = running.pop(process)
                if process.returncode:
                    end_descendants(spared=[other.pid for other in running])
                    error = f"its supervisor died with status {process.returncode}"
                    folder.write_result(folder.run_dir(output, spec.id), {"status": "failed", "error": error})
                folder.mask_scripts(folder.run_dir(output, spec.id), spec)
                free.append(slot)
                yield spec
    finally:
        for process in running:
            process.terminate()
        for process, (spec, _) in running.items():
            process.wait()
            folder.mask_scripts(folder.run_dir(output, spec.id), spec)
        end_descendants()
