"""A sweep's state as a screen, a line and JSON."""

from collections import Counter
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any

from rich.text import Text

from cofcallbacks.analysis.live import DEAD, RUNNING, STUCK
from cofcallbacks.analysis.wording import duration, number, size, span
from cofcallbacks.report.content import nearby, plural
from cofcallbacks.report.now import loss_of, steps_of, time_left
from cofcallbacks.watch import words
from cofcallbacks.watch.pen import BAD, BOLD, DIM, LABEL_CELLS, Pen
from cofcallbacks.watch.sweep_state import DONE, FAILED, WAITING, Best, SweepFollower, SweepRun, SweepState
from cofcallbacks.watch.view import View

_UNDER_WAY = (DEAD, STUCK, RUNNING)
_BAR_CELLS_MOST = 60
# Where locks do not show, the gap between two runs looks like a sweep that was stopped.
_NEXT_RUN_S = 30.0


def _counts(state: SweepState) -> dict[str, int]:
    counts = Counter(run.state for run in state.runs)
    return {name: counts[name] for name in (DONE, RUNNING, STUCK, DEAD, FAILED, WAITING)}


def _tally(state: SweepState) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in _counts(state).items() if count)


def _in(state: SweepState, *names: str) -> list[SweepRun]:
    return [run for name in names for run in state.runs if run.state == name]


def _best(best: Best) -> str:
    show = size if best.metric.endswith("_bytes") else duration if best.metric in ("step_s", "duration_s") else number
    return f"{best.metric} {show(best.value)}, with {best.name}"


def _notices(state: SweepState) -> dict[Hashable, words.Notice]:
    notices: dict[Hashable, words.Notice] = {}
    for run in _in(state, *_UNDER_WAY):
        for finding in run.findings:
            notices[run.id, finding["kind"], finding["rank"]] = (f"{run.name} hangs:", words.notice_of(finding)[1], BAD)
    return notices | {run.id: (f"{run.name} failed:", run.error or "", BAD) for run in _in(state, FAILED)}


def _row(run: SweepRun) -> tuple[list[str], str]:
    cells = ["", "", "", ""]
    if progress := run.progress:
        left = "" if progress["eta_s"] is None else span(progress["eta_s"])
        cells = [steps_of(progress), left, "".join(words.speeds(progress)[:1]), loss_of(progress)]
    state = run.state if progress or run.duration_s is None else f"{run.state} for {span(run.duration_s)}"
    return [run.name, state, *cells], "" if run.state == RUNNING else BAD


def _screen(name: str, state: SweepState, pen: Pen) -> list[Text]:
    word, ended, total = state.live or state.status, len(_in(state, DONE, FAILED)), len(state.runs)
    count, share = f"{ended:,} of {total:,}".ljust(2 * len(f"{total:,}") + len(" of ")), ended / max(1, total)
    cells = min(_BAR_CELLS_MOST, pen.width - LABEL_CELLS - len(count) - len("   100%  59 min 59 s left"))
    bar = pen.bar(share, max(0, cells), words.style_of(word))
    lines = [
        pen.title(name, (word, f"bold {words.style_of(word)}")),
        pen.line(),
        pen.labelled("runs", count, "  ", *bar, f" {int(100 * share):3}%  ", (time_left(state.eta_s), BOLD)),
        pen.labelled("", _tally(state)),
    ]
    if state.best or state.why_no_best:
        lines.append(pen.labelled("best", _best(state.best) if state.best else f"not known: {state.why_no_best}"))
    going = _in(state, *_UNDER_WAY)
    notices, rows = words.body(pen, list(_notices(state).values()), len(going), pen.height - len(lines))
    lines += notices
    if rows:
        header = ("run", "state", "step", "left", "speed", "loss")
        lines += [pen.line(), *pen.table(header, [_row(run) for run in going[:rows]], right=set(header[2:]))]
        if rest := len(going) - rows:
            lines.append(pen.line((f"and {plural(rest, 'more run')}", DIM)))
    return lines


def _facts(output: Path, state: SweepState) -> dict[str, Any]:
    going, best = _in(state, *_UNDER_WAY), state.best
    return {
        "sweep": str(output),
        "status": state.status,
        "live": state.live,
        "progress": {"runs": len(state.runs), **_counts(state), "eta_s": state.eta_s},
        "now": [{"run": run.id, "name": run.name, "live": run.state, "progress": run.progress} for run in going],
        "failures": [{"run": run.id, "name": run.name, "error": run.error} for run in _in(state, FAILED)],
        "best": best and {"parameters": best.parameters, "metric": best.metric, "value": best.value},
        "findings": [{"run": run.id, **finding} for run in going for finding in run.findings],
        "unmeasured": {"best": state.why_no_best} if state.why_no_best else {},
    }


class WatchedSweep:
    def __init__(self, output: Path) -> None:
        self._output, self._follower = output, SweepFollower(output)

    def look(self, is_last: bool) -> View:
        state = self._follower.state(is_last)
        word = state.live or state.status
        news = {key: " ".join(notice[:2]) for key, notice in _notices(state).items()}
        if state.best:
            news["best", state.best.name] = f"best so far: {_best(state.best)}"
        return View(
            _facts(self._output, state),
            partial(_screen, nearby(self._output), state),
            f"{word}: {', '.join(filter(None, [_tally(state), time_left(state.eta_s)]))}",
            (word, _tally(state)),
            news,
            None if state.live in (RUNNING, STUCK) else _NEXT_RUN_S if _in(state, WAITING, DEAD) else 0.0,
        )

    def close(self) -> None:
        self._follower.close()
