"""Runs a sweep's runs as a Slurm job array, through submitit. Each task is a supervisor, as on one machine."""

import contextlib
import json
import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from cofcallbacks.errors import CofError, InputError, log
from cofcallbacks.masking import known_secrets, mask
from cofcallbacks.store import paths
from cofcallbacks.sweep import folder, supervisor
from cofcallbacks.sweep.local import clean_environment
from cofcallbacks.sweep.plan import RunSpec

_SECRETS = "COF_SWEEP_SECRETS"
_SETUP = "COF_SWEEP_SETUP"
_UMASK = "COF_SWEEP_UMASK"
_PRIVATE = 0o077
_FIRST_PORT = 15000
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
    return {**vars(spec), "parameters": {}, "command": command, "env": env, "scripts": dict.fromkeys(spec.scripts, "")}


def _one_training() -> dict[str, str]:
    """What torchrun would set. Lightning reads Slurm's own variables, but accelerate and plain torch do not."""
    import submitit

    job = submitit.JobEnvironment()
    if job.num_tasks == 1:
        return {}
    meeting = {
        "MASTER_ADDR": job.hostnames[0] if job.num_nodes > 1 else "127.0.0.1",
        "MASTER_PORT": _FIRST_PORT + int(job.raw_job_id) % 10_000,
    }
    place = {"RANK": job.global_rank, "WORLD_SIZE": job.num_tasks, "NODE_RANK": job.node}
    place |= {"LOCAL_RANK": job.local_rank, "LOCAL_WORLD_SIZE": job.num_tasks // job.num_nodes}
    # `setup` may have chosen the address and the port.
    chosen = {name: os.environ.get(name, value) for name, value in meeting.items()}
    return {name: str(value) for name, value in (chosen | place).items()}


def _task(fields: dict[str, Any], run: str) -> None:
    secrets, umask = json.loads(os.environ.pop(_SECRETS)), int(os.environ.pop(_UMASK), 8)
    fields["command"] = [secrets[a] if isinstance(a, int) else a for a in fields["command"]]
    fields["env"] = {name: secrets[v] if isinstance(v, int) else v for name, v in fields["env"].items()}
    fields["scripts"] = {name: Path(run, name).read_text("utf-8") for name in fields["scripts"]}
    task = int(os.environ.get("SLURM_PROCID", 0))
    process = supervisor.start(RunSpec(**fields), Path(run), os.environ | _one_training(), task, umask)
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())  # submitit ignores it.
    process.wait()


def _setup_lines(setup: Sequence[str], umask: int) -> list[str]:
    """The user's lines may hold credentials, so they go by the environment. They and the run get the usual umask."""
    return [
        *(line for line in setup if line.startswith("#SBATCH")),
        f"umask {umask:03o}",
        # From 22.05 to 23.11, srun does not take this over from sbatch.
        '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"',
        f'eval "${_SETUP}"',
        f"unset {_SETUP}",
        f'export {_UMASK}="$(umask)"',
        f"umask {_PRIVATE:03o}",
    ]


@contextlib.contextmanager
def _private_files() -> Iterator[int]:
    umask = os.umask(_PRIVATE)
    try:
        yield umask
    finally:
        os.umask(umask)


@contextlib.contextmanager
def _signals_held_back() -> Iterator[None]:
    """A job whose id was never written down could be neither cancelled nor picked up."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _submit(specs: Sequence[RunSpec], output: Path, resources: dict[str, Any], jobs: int, after: str | None) -> None:
    import submitit

    # submitit would have Slurm send SIGUSR2 before the time limit, which ends a trainer. SIGURG is ignored.
    extra = {"signal": f"{signal.SIGURG.value}@0", **resources.get("additional_parameters", {})}
    if after:  # The limit on parallel runs holds within one array only.
        extra["dependency"] = f"afterany:{after.partition('_')[0]}"
    time_min = math.ceil(specs[0].timeout_s / 60) + 2 if specs[0].timeout_s else None
    defaults = {"job_name": "cof-sweep", "time": time_min, "array_parallelism": jobs}
    setup = resources.get("setup", [])
    secrets: dict[str, int] = {}
    runs = [folder.run_dir(output.absolute(), spec.id) for spec in specs]
    for spec, run in zip(specs, runs, strict=True):
        folder.prepare_run(run, spec)
        folder.set_result_aside(run)
        folder.forget_attempt(run)
    orders = [_withhold(spec, secrets) for spec in specs]
    env = clean_environment() | {_SECRETS: json.dumps(list(secrets)), _SETUP: "\n".join(setup)}
    for name in ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK"):  # Those of a job in which the launcher itself runs.
        env.pop(name, None)
    if jobs > 1 and not resources.get("exclusive"):
        env["COF_SHARED_HOST"] = "1"
    try:
        # submitit takes no environment but the process's.
        with mock.patch.dict(os.environ, env, clear=True), _private_files() as umask:
            executor = submitit.SlurmExecutor(output / "slurm", max_num_timeout=0)
            ours = {"additional_parameters": extra, "setup": _setup_lines(setup, umask)}
            executor.update_parameters(**(defaults | resources | ours))
            submitted = executor.map_array(_task, orders, list(map(str, runs)))
    except submitit.core.utils.FailedJobError as error:
        raise CofError(f"Slurm refused the jobs: {str(error).strip()}") from None
    for run, job in zip(runs, submitted, strict=True):
        paths.write_json(run / folder.JOB, {"job_id": job.job_id})
    for spec, job in zip(specs, submitted, strict=True):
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
    try:
        return paths.read_json(folder.run_dir(output, spec.id) / folder.JOB).get("job_id")
    except InputError:  # It is submitted again. The run's lock keeps the two jobs from both running it.
        return None


def _settle(run: Path, job: str, state: str | None) -> None:
    """A job that was killed outright leaves no result, or only its supervisor's word that it was stopped."""
    result = folder.read_attempt(run)
    if result["status"] == "interrupted" or "ended_s" not in result:
        error = f"Slurm job {job} ended as {state}" if state else f"Slurm job {job} ended without a result"
        folder.forget_attempt(run)
        folder.write_result(run, {**result, "status": _ENDINGS.get(state or "", "failed"), "error": error})
    (run / folder.JOB).unlink(missing_ok=True)


def run_on_slurm(
    specs: Sequence[RunSpec], output: Path, resources: dict[str, Any], jobs: int
) -> Generator[RunSpec, None, None]:
    """Each run as it ends. Jobs that an earlier launcher left are picked up, and whatever ends this one leaves them."""
    new = [spec for spec in specs if not _job_of(output, spec)]
    for first in range(0, len(new), _ARRAY_SIZE_MOST):
        after = _job_of(output, new[first - 1]) if first else None
        with _signals_held_back():
            _submit(new[first : first + _ARRAY_SIZE_MOST], output, resources, jobs, after)
    open_jobs = left_on_slurm(specs, output)
    started_s = time.monotonic()
    while open_jobs:
        if (states := _states()) is not None:
            for job in [job for job in open_jobs if states.get(job, "COMPLETED") in _ENDED]:
                spec = open_jobs.pop(job)
                _settle(folder.run_dir(output, spec.id), job, states.get(job))
                folder.mask_scripts(folder.run_dir(output, spec.id), spec)
                yield spec
        if open_jobs:
            time.sleep(min(_POLL_MOST_S, 1 + (time.monotonic() - started_s) / 50))


def left_on_slurm(specs: Sequence[RunSpec], output: Path) -> dict[str, RunSpec]:
    """By the id of their job."""
    return {job: spec for spec in specs if (job := _job_of(output, spec))}


def cancel(specs: Sequence[RunSpec], output: Path) -> None:
    open_jobs = left_on_slurm(specs, output)
    if open_jobs and subprocess.run(["scancel", *open_jobs], check=False).returncode == 0:
        for spec in open_jobs.values():
            (folder.run_dir(output, spec.id) / folder.JOB).unlink(missing_ok=True)
            folder.mask_scripts(folder.run_dir(output, spec.id), spec)
