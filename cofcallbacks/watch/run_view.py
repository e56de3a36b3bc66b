"""A run's state as a screen, a line and JSON."""

from collections import Counter
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any

from rich.text import Text

from cofcallbacks.analysis.live import DEAD, ENDED, RUNNING
from cofcallbacks.analysis.summary_types import RankNow
from cofcallbacks.analysis.wording import duration, number, size, span
from cofcallbacks.report import content
from cofcallbacks.report.now import loss_of, steps_of, time_left
from cofcallbacks.schema import SPAN_PHASES
from cofcallbacks.schema.live import SILENT, STOPPED
from cofcallbacks.watch import words
from cofcallbacks.watch.gauges import TREND_POINTS, MemoryNow, phase_means_s
from cofcallbacks.watch.laggards import Lag, laggard_first, lags
from cofcallbacks.watch.pen import BAD, DIM, GOOD, LABEL_CELLS, WARN, Part, Pen
from cofcallbacks.watch.run_state import RunFollower, RunState
from cofcallbacks.watch.view import View

_NEARLY_FULL = 0.92
_BAR_CELLS_LEAST, _BAR_CELLS_MOST = 8, 60
_MILESTONES = 10
_ALARM_LINES = 6


def _word(state: RunState) -> str:
    return state.live or state.status


def _heard_s(state: RunState) -> float | None:
    return min((each["silent_s"] for each in state.now if each["silent_s"] is not None), default=None)


def _since(state: RunState) -> str:
    elapsed_s = [each.elapsed_s for each in state.segment.statuses.values()]
    elapsed_s += [each.duration_s for each in state.segment.launchers if each.duration_s and not elapsed_s]
    age = f" {'for' if state.live == RUNNING else 'after'} {span(max(elapsed_s))}" if elapsed_s else ""
    heard_s = _heard_s(state)
    return age + ("" if heard_s is None else f", last heard {span(heard_s)} ago")


def _steps(state: RunState) -> str:
    if state.progress:
        return steps_of(state.progress)
    steps = [status.step for status in state.segment.statuses.values()]
    return f"{min(steps):,}" if steps else ""


def _stage(state: RunState) -> str | None:
    """Unless it is a training."""
    stage = state.segment.manifest.stage if state.segment.manifest else None
    return None if stage == "fit" else stage


def _share_done(state: RunState) -> float | None:
    progress = state.progress
    return progress["step"] / progress["total_steps"] if progress and progress["total_steps"] else None


def _step_line(pen: Pen, state: RunState) -> Text:
    left, share = time_left(state.progress["eta_s"] if state.progress else None), _share_done(state)
    if share is None or state.progress is None:
        return pen.labelled("step", _steps(state), left and f", {left}")
    # Of the widest that the texts get, so that the bar stands still.
    steps = _steps(state).ljust(2 * len(f"{state.progress['total_steps']:,}") + len(" of "))
    cells = min(_BAR_CELLS_MOST, pen.width - LABEL_CELLS - len(steps) - len("   100%  59 min 59 s left"))
    bar = pen.bar(share, cells, words.style_of(_word(state))) if cells >= _BAR_CELLS_LEAST else []
    return pen.labelled("step", steps, "  " if bar else "", *bar, f" {int(100 * share):3}%  ", (left, "bold"))


def _with_trend(pen: Pen, label: str, texts: list[str], trend: str, style: str = "") -> Text:
    room = pen.width - LABEL_CELLS - TREND_POINTS - 2
    while len(texts) > 1 and len(", ".join(texts)) > room:
        texts = texts[:-1]
    text = ", ".join(texts)
    return pen.labelled(label, (text.ljust(min(room, 56)), style), ("  " + trend if len(text) <= room else "", "cyan"))


def _phase_line(pen: Pen, means_s: dict[str, float]) -> Text:
    parts: list[Part] = []
    room, step_s = pen.width - LABEL_CELLS, sum(means_s.values())
    for phase, time_s in means_s.items():
        name, share = pen.cut(phase, 24), f" {time_s / step_s:.0%}"
        room -= len(name + share) + 2 * bool(parts)
        if time_s >= 0.005 * step_s and room >= 0:
            parts += [", " * bool(parts), name, (share, "cyan")]
    return pen.labelled("phases", *parts)


def _fullest(state: RunState) -> MemoryNow | None:
    def fill(memory: MemoryNow) -> float:
        return (memory.peak_bytes or memory.used_bytes) / (memory.limit_bytes or 1)

    return max(state.memory.values(), key=fill, default=None)


def _memory_line(pen: Pen, memory: MemoryNow, ranks: int) -> Text:
    most_bytes, limit_bytes = max(memory.used_bytes, memory.peak_bytes or 0), memory.limit_bytes
    text = f"{size(memory.used_bytes)} {'resident' if memory.on_host else 'allocated'}"
    text += f", peak {size(most_bytes)}" if memory.peak_bytes else ""
    text += f" of {size(limit_bytes)}" if limit_bytes else ""
    is_full = limit_bytes and most_bytes >= _NEARLY_FULL * limit_bytes
    return pen.labelled("memory", (text, WARN if is_full else ""), (f" (rank {memory.rank})" * (ranks > 1), DIM))


def _figure_lines(pen: Pen, state: RunState) -> list[Text]:
    lines = [_step_line(pen, state)] if state.segment.statuses and not _stage(state) else []
    if state.progress and (speeds := words.speeds(state.progress)):
        lines.append(_with_trend(pen, "speed", speeds, pen.trend(state.trends.steps_per_s, from_zero=True)))
    if state.progress and (loss := loss_of(state.progress)):
        style = BAD if isinstance(state.progress["loss"], str) else ""
        lines.append(_with_trend(pen, "loss", [loss], pen.trend(state.trends.loss, from_zero=False), style))
    if any((means_s := phase_means_s(state.segment)).values()):
        lines.append(_phase_line(pen, means_s))
    if memory := _fullest(state):
        lines.append(_memory_line(pen, memory, state.segment.ranks))
    if power := state.power:
        lines.append(pen.labelled("power", f"{number(power.power_w)} W, {content.plural(power.devices, 'device')}"))
    elif not state.live and state.summary and (power_w := state.summary["power_w"]):
        lines.append(pen.labelled("power", f"{number(power_w)} W on average"))
    if state.now and state.segment.ranks > 1:
        counts = Counter(each["state"] for each in state.now) + Counter(unheard=len(state.segment.missing_ranks))
        said = [(f"{count:,} {name}", "" if name in (RUNNING, ENDED) else WARN) for name, count in counts.items()]
        lines.append(pen.labelled("ranks", *[part for each in said for part in (", ", each)][1:]))
    return lines


def _failure_notices(state: RunState) -> list[words.Notice]:
    if failure := state.failure:
        place = content.failure_place(failure, state.status)
        return [(f"{place}:", " ".join(filter(None, [failure["error"], failure.get("advice")])), BAD)]
    if state.live == DEAD and not any(each["kind"] == "hang" for each in state.findings):
        return [("dead:", "It stopped without raising an error, as after kill -9 or the loss of its machine.", BAD)]
    return []


def _notices(state: RunState) -> list[words.Notice]:
    notices, summary = [*_failure_notices(state), *map(words.notice_of, state.findings)], state.summary
    if damaged := state.segment.damaged:
        notices.append(("damaged:", ", ".join(damaged), WARN))
    elif summary and not summary["complete"]:
        notices.append(("Missing from the record:", f"{summary['unmeasured']['rows']}.", WARN))
    if why_not := state.why_not_all_findings:
        notices.append((f"Findings may be missing: {why_not}.", "", DIM))
    elif not notices and summary and content.is_clean(summary) and _word(state) in (RUNNING, "completed"):
        notices.append((f"No findings{' so far' if state.live else ''}.", "", GOOD))
    return notices


def _rank_row(each: RankNow, lag: Lag | None, memory: MemoryNow | None) -> tuple[list[str], str]:
    state, since_s = each["state"], each["since_s"]
    note = f"{lag.phase} +{duration(lag.extra_s)}" if lag and state == RUNNING else ""
    if state in (DEAD, STOPPED, SILENT) and each["silent_s"] is not None:
        note = f"heard {span(each['silent_s'])} ago"
    # The phases of a quick step would only flicker.
    is_telling = since_s is None or since_s >= 1 or state != RUNNING or each["phase"] in SPAN_PHASES
    phase = each["phase"] + ("" if since_s is None or state == ENDED else f" {span(since_s)}")
    cells = [str(each["rank"]), each["host"] or "", state, f"{each['step']:,}", phase if is_telling else "training"]
    style = WARN if state == "waiting" or (lag and state == RUNNING) else "" if state in (RUNNING, ENDED) else BAD
    return [*cells, size(memory.used_bytes) if memory else "", note], style


def _screen(name: str, state: RunState, pen: Pen) -> list[Text]:
    name += f":{state.segment.number}" * (state.segments > 1) + (f" ({stage})" if (stage := _stage(state)) else "")
    word = _word(state)
    lines = [pen.title(name, (word, f"bold {words.style_of(word)}"), _since(state)), pen.line()]
    said = _notices(state)
    # In a low window, what has gone wrong matters more than the last figures.
    kept_free = _ALARM_LINES * any(style == BAD for _, _, style in said)
    lines += _figure_lines(pen, state)[: max(1, pen.height - len(lines) - kept_free)]
    notices, rows = words.body(pen, said, len(state.now), pen.height - len(lines))
    lines += notices
    if rows:
        late = lags(state.segment)
        blamed = next((each["rank"] for each in state.findings if each["kind"] in ("hang", "straggler")), None)
        first = laggard_first(state.now, late, blamed if state.live != RUNNING or blamed in late else None)[:rows]
        cells = [_rank_row(each, late.get(each["rank"]), state.memory.get(each["rank"])) for each in first]
        header = ("rank", "host", "state", "step", "in", "memory", "note")
        lines += [pen.line(), *pen.table(header, cells, right={"rank", "step", "memory"})]
        if rest := len(state.now) - rows:
            lines.append(pen.line((f"and {content.plural(rest, 'more rank')}", DIM)))
    return lines


def _line(state: RunState) -> str:
    progress = state.progress
    parts = [_stage(state) or f"step {_steps(state)}"]
    if progress:
        loss = loss_of(progress)
        parts += [time_left(progress["eta_s"]), *words.speeds(progress)[:1], loss and f"loss {loss}"]
    if state.live == DEAD and (heard_s := _heard_s(state)) is not None:
        parts[1:] = [f"last heard {span(heard_s)} ago"]
    segment = f" (segment {state.segment.number})" * (state.segments > 1)
    return f"{_word(state)}{segment}: {', '.join(filter(None, parts))}"


def _news(state: RunState) -> dict[Hashable, str]:
    number = state.segment.number
    news: dict[Hashable, str] = {(number, each[0]): " ".join(each[:2]) for each in _failure_notices(state)}
    for finding in state.findings:
        places = [(place["file"], place["line"]) for place in finding["where"] or ()][:1]
        # Its figures move with each look, and a job may hang more than once.
        which = (finding["rank"], _steps(state), *places) if finding["kind"] == "hang" else finding["owner"]
        setting = finding["change"] and finding["change"]["setting"]
        news[number, finding["kind"], which, setting] = " ".join(words.notice_of(finding)[:2])
    return news


def _facts(record: Path, state: RunState) -> dict[str, Any]:
    memory = _fullest(state)
    return {
        "record": str(record),
        "segment": state.segment.number,
        "status": state.status,
        "live": state.live,
        "heard_s": _heard_s(state),
        "progress": state.progress,
        "phase_s": phase_means_s(state.segment),
        "memory": memory and memory._asdict(),
        "power_w": state.power and state.power.power_w,
        "now": state.now,
        "failure": state.failure,
        "findings": state.findings,
        "unmeasured": {"findings": state.why_not_all_findings} if state.why_not_all_findings else {},
    }


class WatchedRun:
    def __init__(self, record: Path, number: int | None) -> None:
        self._record, self._follower = record, RunFollower(record, number)

    def look(self, is_last: bool) -> View | None:
        if (state := self._follower.state(is_last)) is None:
            return None
        tenths = int(_MILESTONES * (_share_done(state) or 0.0))
        has_speed = bool(state.progress and state.progress["step_s"])
        return View(
            _facts(self._record, state),
            partial(_screen, content.nearby(self._record), state),
            _line(state),
            (state.segment.number, _word(state), tenths, has_speed),
            _news(state),
            state.patience_s,
        )

    def close(self) -> None:
        self._follower.close()
