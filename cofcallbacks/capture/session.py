"""One command under its providers: its environment before, and the launcher's part of the record after."""

import itertools
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import to_builtins

from cofcallbacks.capture import nsight, valgrind
from cofcallbacks.capture.child import Child
from cofcallbacks.capture.host_energy import HostEnergy
from cofcallbacks.capture.lookout import LAUNCHER_VARIABLE, Lookout
from cofcallbacks.capture.providers import VALGRIND
from cofcallbacks.capture.raw_files import keep_raw_files
from cofcallbacks.devices import energy_history
from cofcallbacks.devices.environment import quick_environment
from cofcallbacks.errors import give_up, means_oom
from cofcallbacks.masking import known_secrets, mask_command
from cofcallbacks.schema import FORMAT
from cofcallbacks.schema.live import STUCK_AFTER_VARIABLE
from cofcallbacks.schema.status import LauncherStatus, Manifest, Status
from cofcallbacks.schema.tables import EnergyRow
from cofcallbacks.store import paths
from cofcallbacks.store.reader import Segment, main_segment, read_segment
from cofcallbacks.store.writer import append_rows

_STARTUP = Path(__file__).parent / "startup"
_FROM_START = "COF_FROM_START"
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# The `hang` finding says the rest.
ENDED_AS_STUCK: tuple[Status, str] = ("failed", "the job was stuck, and its launcher ended it")


def _kernel_oom_kills() -> int:
    counters = Path("/proc/vmstat")
    lines = counters.read_text().splitlines() if counters.exists() else []
    return next((int(line.split()[1]) for line in lines if line.startswith("oom_kill ")), 0)


class Outcome(NamedTuple):
    segment: int
    status: LauncherStatus
    # Of the launchers that share the segment, on several nodes, this one ended first.
    is_first: bool


class Session:
    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        providers: Sequence[str],
        record: Path,
        from_start: bool = False,
        end_stuck: bool = False,
        stuck_after_s: float | None = None,
    ) -> None:
        """`from_start`: each process's first recording reaches back to the start of that process."""
        # A later run moves the link `latest`.
        self.record = record.resolve() if record.is_symlink() else record.absolute()
        self.record.mkdir(parents=True, exist_ok=True)
        self._providers = providers
        self._secrets = known_secrets(command, env)
        self._shown_command = mask_command(command, self._secrets)
        self._earlier_segment = max(paths.segment_numbers(self.record), default=0)
        self._lookout = Lookout(self.record, self._earlier_segment, end_stuck)
        self._is_looking = True
        self._oom_kills = _kernel_oom_kills()
        # Private, and outside the record: raw files hold the command line until they are masked.
        self._staging = Path(tempfile.mkdtemp(prefix="cof-"))
        self._valgrind = next((name for name in providers if name in VALGRIND), None)
        self._nsight = next((name for name in providers if name in nsight.PROVIDERS), None)
        self._links = None
        if "links" in providers and env.get("SLURM_LOCALID", "0") == "0":
            from cofcallbacks.capture.link_log import LinkLog

            self._links = LinkLog(self._staging)

        wrapper = valgrind.wrap(self._valgrind, self._staging) if self._valgrind else []
        if self._nsight:
            wrapper = nsight.wrap(self._nsight, self._staging)
        self.command = [*wrapper, *command]
        self.env = {
            # A sweep may itself run under `cof run`.
            **{name: value for name, value in env.items() if name not in (_FROM_START, energy_history.VARIABLE)},
            **({STUCK_AFTER_VARIABLE: str(stuck_after_s)} if stuck_after_s else {}),
            LAUNCHER_VARIABLE: str(os.getpid()),
            "COF_RUN_DIR": str(self.record),
            # Inside the command, `nsys` stands for any run under Nsight.
            "COF_PROVIDERS": ",".join(dict.fromkeys([*providers, *(["nsys"] if self._nsight else [])])),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), env.get("PYTHONPATH")])),
        }
        self._histories = Path(tempfile.mkdtemp(prefix="cof-energy-")) if from_start else None
        if self._histories:
            self.env |= {_FROM_START: "1", energy_history.VARIABLE: str(self._histories)}
        self._energy = None
        # Also without the provider, since a script's own CofEnergy must cover a time line that reaches back.
        if from_start or "energy" in providers:
            try:
                self._energy = HostEnergy(self._histories, env.get("COF_SHARED_HOST") == "1")
            except RuntimeError as error:  # No thread can be started.
                give_up("the launcher's energy", error)
        self._start_epoch_s, self._start_s = time.time(), time.perf_counter()
        self._duration_s: float | None = None

    def stop_clock(self) -> None:
        if self._duration_s is None:
            self._duration_s = time.perf_counter() - self._start_s
        if self._energy:
            self._energy.stop()

    def tick(self, final: bool = False) -> None:
        try:
            if self._links:
                self._links.poll(final)
        except Exception as error:
            self._links = None
            give_up("the links provider", error)

    def why_stuck(self) -> str | None:
        """Looks at the job, if that is due. It answers only where a stuck job is to be ended."""
        try:
            if self._is_looking:
                self._lookout.poll()
        except OSError:
            pass  # The disk may answer the next time.
        except Exception as error:
            self._is_looking = False
            give_up("the launcher's look for hangs", error)
        return self._lookout.why_end

    def discard(self) -> None:
        self.stop_clock()
        for folder in filter(None, (self._staging, self._histories)):
            shutil.rmtree(folder, ignore_errors=True)

    def finish(self, child: Child, stopped: tuple[Status, str] | None = None, log_tail: str = "") -> Outcome:
        """Write the launcher's part, once the command has ended.

        `stopped`: the status and the reason, where we ended the command ourselves.
        """
        returncode = child.wait()
        self.stop_clock()
        self.tick(final=True)
        try:
            stuck = self._lookout.stuck_segment
            segment = read_segment(self.record, stuck) if stuck else main_segment(self.record, self._earlier_segment)
            status, error = stopped or self._judge(returncode, segment, log_tail)
            number = segment.number if segment else self._new_segment()
            outcome = LauncherStatus(
                status, returncode, self._duration_s, error, self._shown_command, list(self._providers)
            )
            part = self._claim_part(number)
            is_first = part.name == paths.LAUNCHER
            self._parse(part, outcome)
            if not (segment and segment.ranks):
                self._add_peak(child, stopped is not None, outcome)
                self._add_energy(part, is_first, outcome)
            keep_raw_files(self._staging, part, self._secrets)
            paths.write_json(part / paths.STATUS, to_builtins(outcome))
        finally:
            self.discard()
        return Outcome(number, outcome, is_first)

    def _judge(self, returncode: int, segment: Segment | None, log_tail: str) -> tuple[Status, str | None]:
        if returncode == 0:
            return "completed", None
        if returncode > 0:
            error = f"the command exited with status {returncode}"
        else:
            error = f"the command was ended by signal {-returncode} ({signal.strsignal(-returncode)})"
        said = {status.status for status in segment.statuses.values()} if segment else set()
        if returncode in (-signal.SIGKILL, 128 + signal.SIGKILL) and _kernel_oom_kills() > self._oom_kills:
            return "oom", f"{error}, from the kernel's out-of-memory killer"
        if "oom" in said or ("failed" not in said and means_oom(log_tail)):
            return "oom", error
        interrupted = -returncode in _INTERRUPTS or ("interrupted" in said and "failed" not in said)
        return "interrupted" if interrupted else "failed", error

    def _add_peak(self, child: Child, was_stopped: bool, outcome: LauncherStatus) -> None:
        if "mem" not in self._providers:
            return
        if tool := self._valgrind or self._nsight:
            outcome.unmeasured["memory"] = f"under {tool}, the peak would be the tool's"
        elif was_stopped:
            outcome.unmeasured["memory"] = "the command was stopped, and its processes' peaks were lost with them"
        elif child.peak_bytes is None:
            outcome.unmeasured["memory"] = "the command stayed too small for its peak to be told from the launcher's"
        else:
            outcome.peak_memory_bytes = child.peak_bytes

    def _add_energy(self, part: Path, is_first: bool, outcome: LauncherStatus) -> None:
        # Two launchers may read the same devices, and their rows would count them twice.
        if self._energy and "energy" in self._providers and is_first:
            end_s = self._start_s + (self._duration_s or 0.0)
            if rows := self._energy.rows(self._start_s, end_s, outcome):
                append_rows(part, EnergyRow.table, rows)

    def _new_segment(self) -> int:
        number = paths.claim_segment(self.record)
        environment = {**quick_environment(), "command": self._shown_command}
        manifest = Manifest(FORMAT, self._start_epoch_s, stage="command", environment=environment)
        paths.write_json(paths.segment_dir(self.record, number) / paths.MANIFEST, to_builtins(manifest))
        return number

    def _claim_part(self, number: int) -> Path:
        suffixes = itertools.chain([""], (f"-{count}" for count in itertools.count(2)))
        while True:
            part = paths.segment_dir(self.record, number) / f"{paths.LAUNCHER}{next(suffixes)}"
            try:
                part.mkdir()
            except FileExistsError:
                continue
            return part

    def _parse(self, part: Path, outcome: LauncherStatus) -> None:
        if self._nsight and (reason := nsight.why_no_report(self._nsight, self._staging)):
            outcome.unmeasured["nsys"] = reason
        elif self._valgrind:
            tool = valgrind.tool_of(self._valgrind)
            rows = valgrind.parse(tool, self._staging)
            if rows is None:
                outcome.unmeasured[tool] = "Valgrind wrote no result; its log is in the record"
            else:
                append_rows(part, tool, rows)
                outcome.parsed.append(tool)
