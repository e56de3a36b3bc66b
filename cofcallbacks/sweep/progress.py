"""What a sweep says while it runs, on stderr: a bar on a terminal, and plain lines anywhere."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from cofcallbacks.analysis.wording import duration, number
from cofcallbacks.masking import mask
from cofcallbacks.report.content import plural
from cofcallbacks.report.sweep_table import label
from cofcallbacks.report.terminal import console, plain
from cofcallbacks.schema.sweep import Result
from cofcallbacks.sweep import folder
from cofcallbacks.sweep.log_secrets import masked_log
from cofcallbacks.sweep.plan import RunSpec

_TAIL_LINES = 12


class _Closable:
    """A stream that goes quiet when its reader has gone. rich would end the program instead."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def output_may_close() -> Iterator[None]:
    """A sweep outlives `| head`, a killed `tee` and its terminal."""
    streams: list[Any] = [stream and _Closable(stream) for stream in (sys.stdout, sys.stderr)]
    with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
        yield


class SweepProgress(Progress):
    def __init__(self, runs: int, shown_parameters: list[str], secrets: set[str]) -> None:
        out = console(stderr=True)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
        # Seldom redrawn, since the launcher shares the CPUs with the run that it measures.
        super().__init__(*columns, console=out, transient=True, refresh_per_second=1, disable=not out.is_terminal)
        self._bar = self.add_task("", total=runs)
        self._runs, self._done = runs, 0
        self._shown_parameters, self._secrets = shown_parameters, secrets
        self._started_s = time.monotonic()

    def again(self, runs: int) -> None:
        self._runs += runs
        self.update(self._bar, total=self._runs)
        self.console.print(f"Other work on the machine disturbed {plural(runs, 'run')}. Running again.")

    def ended(self, spec: RunSpec, run: Path, result: Result) -> None:
        self._done += 1
        left_s = (time.monotonic() - self._started_s) / self._done * (self._runs - self._done)
        left = f"about {timedelta(seconds=round(left_s))} left" if self._done < self._runs else ""
        self.update(self._bar, completed=self._done, description=left)
        figures, lost = result.get("figures", {}), result.get("disturbed_share")
        speed, step_s = figures.get("samples_per_s"), figures.get("step_s")
        parts = [
            result["status"] + (f" after {duration(result['duration_s'])}" if "duration_s" in result else ""),
            f"{number(speed)} samples/s" if speed else f"{duration(step_s)} a step" if step_s else None,
            f"disturbed (other work took {lost:.0%} of its CPU time)" if lost else None,
            result.get("error"),
            left if self.disable else None,
        ]
        name = label(mask(spec.parameters), self._shown_parameters) + (f" (repeat {spec.repeat})" * (spec.repeat > 1))
        failed = result["status"] in folder.FAILURES
        line = f"[{self._done}/{self._runs}] {name}: {', '.join(filter(None, parts))}"
        self.console.print(plain(line), style="red" if failed else None, soft_wrap=True)
        if failed and (log := run / result.get("log", "log.txt")).exists():
            tail = folder.log_tail(log, _TAIL_LINES, result.get("log_from_byte", 0))
            tail = masked_log(tail, spec, run, result, self._secrets)
            for text in [*tail.splitlines(), f"(the whole log is {log})"]:
                self.console.print(plain(f"    {text}"), style="dim", soft_wrap=True)
