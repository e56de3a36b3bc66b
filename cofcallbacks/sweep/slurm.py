"""Runs a sweep's runs as a Slurm job array, through submitit. Each task is a supervisor, as on one machine."""

import json
import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from cofcallbacks.errors import CofError, InputError, log
from cofcallbacks.masking import known_secrets, mask
from cofcallbacks.store import paths
from cofcallbacks.sweep import folder, supervisor
from cofcallbacks.sweep.local import clean_environment
from cofcallbacks.sweep.plan import RunSpec

_JOB = "job.json"
_SECRETS = "COF_SWEEP_SECRETS"
_ARRAY_SIZE_MOST = 1000  # Slurm's default MaxArraySize is 1001.
_POLL_MOST_S = 30.0
_ENDINGS = {"TIMEOUT": "timeout", "DEADLINE": "timeout", "OUT_OF_MEMORY": "oom", "PREEMPTED": "interrupted"}
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "NODE_FAIL", "BOOT_FAIL", *_ENDINGS}


def check_available() -> None:
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise InputError('--executor slurm needs submitit. In the checkout, run: pip install ".[slurm]"') from None
    if not shutil.which("sbatch"):
        raise InputError("--executor slurm needs sbatch, which is not on PATH. Run this on a login node.")


def _withhold(spec: RunSpec, secrets: dict[str, int]) -> dict[str, Any]:
    """submitit pickles its orders into the folder. Credentials go by the job's environment, and a number stands in."""

    def number(value: str) -> int:
        return secrets.setdefault(value, len(secrets))

    hidden = known_secrets([], spec.parameters | spec.env)
    command = [
        a if a == shown else number(a) for a, shown in zip(spec.command, folder.shown_command(spec), strict=True)
    ]
    env = {name: v if mask(v, name) == v and v not in hidden else number(v) for name, v in spec.env.items()}
    return {**vars(spec), "parameters": {}, "command": command, "env": env}


def _task(fields: dict[str, Any], run: str) -> None:
    secrets = json.loads(os.environ.pop(_SECRETS))
    fields["command"] = [secrets[a] if isinstance(a, int) else a for a in fields["command"]]
    fields["env"] = {name: secrets[v] if isinstance(v, int) else v for name, v in fields["env"].items()}
    process = supervisor.start(RunSpec(**fields), Path(run), dict(os.environ), int(os.environ.get("SLURM_PROCID", 0)))
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())  # submitit ignores it.
    process.wait()


def _submit(specs: Sequence[RunSpec], output: Path, resources: dict[str, Any], jobs: int, after: str | None) -> None:
    import submitit

    # submitit would have Slurm send SIGUSR2 before the time limit, which ends a trainer. SIGURG is ignored.
    extra = {"signal": f"{signal.SIGURG.value}@0", **resources.get("additional_parameters", {})}
    if after:  # The limit on parallel runs holds within one array only.
        extra["dependency"] = f"afterany:{after.partition('_')[0]}"
    time_min = math.ceil(specs[0].timeout_s / 60) + 2 if specs[0].timeout_s else None
    defaults = {"job_name": "cof-sweep", "time": time_min, "array_parallelism": jobs}
    executor = submitit.SlurmExecutor(output / "slurm", max_num_timeout=0)
    executor.update_parameters(**(defaults | resources | {"additional_parameters": extra}))
    secrets: dict[str, int] = {}
    runs = [folder.run_dir(output.absolute(), spec.id) for spec in specs]
    for spec, run in zip(specs, runs, strict=True):
        folder.prepare_run(run, spec)
        folder.forget_result(run)
    orders = [_withhold(spec, secrets) for spec in specs]
    env = clean_environment() | {_SECRETS: json.dumps(list(secrets))}
    if jobs > 1 and not resources.get("exclusive"):
        env["COF_SHARED_HOST"] = "1"
    try:
        with mock.patch.dict(os.environ, env, clear=True):  # submitit takes no environment but the process's.
            submitted = executor.map_array(_task, orders, list(map(str, runs)))
    except submitit.core.utils.FailedJobError as error:
        raise CofError(f"Slurm refused the jobs: {str(error).strip()}") from None
    for spec, run, job in zip(specs, runs, submitted, strict=True):
        paths.write_json(run / _JOB, {"job_id": job.job_id})
        folder.append_history(output, spec, f"submitted as job {job.job_id}")


def _states() -> dict[str, str] | None:
    """From squeue, since sacct needs an accounting database. None while the controller does not answer."""
    command = ["squeue", "--noheader", "--array", "--states=all", f"--user={os.getuid()}", "--format=%i %T"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        log.warning("squeue failed, and will be asked again: %s", done.stderr.strip())
        return None
    return {job: state for job, _, state in (line.partition(" ") for line in done.stdout.splitlines())}


def _job_of(output: Path, spec: RunSpec) -> str | None:
    return paths.read_json(folder.run_dir(output, spec.id) / _JOB).get("job_id")


def _settle(run: Path, job: str, state: str | None) -> None:
    """A job that was killed outright leaves no result, or only its supervisor's word that it was stopped."""
    result = folder.read_result(run)
    if result["status"] == "interrupted" or "ended_s" not in result:
        error = f"Slurm job {job} ended as {state}" if state else f"Slurm job {job} ended without a result"
        folder.forget_result(run)
        folder.write_result(run, {**result, "status": _ENDINGS.get(state or "", "failed"), "error": error})
    (run / _JOB).unlink(missing_ok=True)


def run_on_slurm(
    specs: Sequence[RunSpec], output: Path, resources: dict[str, Any], jobs: int
) -> Generator[RunSpec, None, None]:
    """Each run as it ends. Jobs that an earlier launcher left are picked up. Closing the generator cancels the rest."""
    open_jobs: dict[str, RunSpec] = {}
    try:
        open_jobs = {job: spec for spec in specs if (job := _job_of(output, spec))}
        new = [spec for spec in specs if not _job_of(output, spec)]
        for first in range(0, len(new), _ARRAY_SIZE_MOST):
            batch = new[first : first + _ARRAY_SIZE_MOST]
            _submit(batch, output, resources, jobs, _job_of(output, new[first - 1]) if first else None)
            open_jobs |= {str(_job_of(output, spec)): spec for spec in batch}
        started_s = time.monotonic()
        while open_jobs:
            if (states := _states()) is not None:
                for job in [job for job in open_jobs if states.get(job, "COMPLETED") in _ENDED]:
                    spec = open_jobs.pop(job)
                    _settle(folder.run_dir(output, spec.id), job, states.get(job))
                    yield spec
            if open_jobs:
                time.sleep(min(_POLL_MOST_S, 1 + (time.monotonic() - started_s) / 50))
    finally:
        if open_jobs:
            subprocess.run(["scancel", *open_jobs], check=False)
            for spec in open_jobs.values():
                (folder.run_dir(output, spec.id) / _JOB).unlink(missing_ok=True)
