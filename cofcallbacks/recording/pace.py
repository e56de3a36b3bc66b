"""How fast the last steps went, and how long the rest of the run will take."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.step_means import mean_phase_s, rate_per_s
from cofcallbacks.recording.timeline import Timeline
from cofcallbacks.schema import DATA, FORWARD, H2D, STARTUP, VALIDATION, warmup_steps
from cofcallbacks.schema.live import Pace

_RECENT_STEPS, _RECENT_S = 50, 60.0
_MARKS_MOST = 16
# Something that is this many periods late is rarer than it looked.
_LATE = 1.5
# A mean period is not exact, and the last turn often comes with the last step.
_NEARLY = 0.05
# Beside the spans' names: the wait for an epoch's first batch.
_EPOCH = "\0epoch"


@dataclass
class _Turns:
    """Of something that comes every so many steps. One turn may be several spans at the same step."""

    first_step: int
    last_step: int
    count: int = 1
    first_s: float = 0.0
    later_s: float = 0.0

    def add(self, step: int, time_s: float) -> None:
        self.count, self.last_step = self.count + (step > self.last_step), max(step, self.last_step)
        if self.count == 1:
            self.first_s += time_s
        else:
            self.later_s += time_s

    @property
    def each_s(self) -> float:
        """The first may compile, or start workers."""
        return self.later_s / (self.count - 1) if self.count > 1 else self.first_s


class Pacer:
    """Entries come on the training thread. Any thread may ask."""

    def __init__(self, job: Job, line: Timeline, steps_before: Callable[[], int | None] = lambda: None) -> None:
        """`steps_before`: the job's steps before this training, which a resumed loop's time line does not count."""
        self._job, self._line, self._steps_before = job, line, steps_before
        self.start_step = 0
        # A step in which the rank was stuck says nothing of those to come.
        self.stuck_step: int | None = None
        # The epochs that were seen to begin, and the first steps of the last two.
        self.epochs = 0
        self.epoch_starts: deque[int] = deque(maxlen=2)
        self._recent: deque[Entry] = deque(maxlen=_RECENT_STEPS)
        # At its end: the pace, and whether the steps had kept to the plan.
        self._last: tuple[Pace, bool] | None = None
        self._turns: dict[str, _Turns] = {}
        # The count and the time of the usual steps, now and at some earlier points.
        self._usual = (0, 0.0)
        self._marks, self._stride = [self._usual], 1

    def add_step(self, step: Entry) -> None:
        notes = step.notes
        if "epoch_start" in notes:
            self.epochs += 1
            self.epoch_starts.append(step.step)
        if (
            step.step <= self.start_step + 1
            or step.step == self.stuck_step
            or "compiled" in notes
            or "profiled" in notes
        ):
            return
        self._recent.append(step)
        time_s = step.duration_s
        if "epoch_start" in notes:
            wait_s = (step.device_s or step.host_s).get(DATA, 0.0)
            self._add_turn(_EPOCH, step.step, wait_s)
            time_s -= wait_s
        self._usual = usual = (self._usual[0] + 1, self._usual[1] + time_s)
        if usual[0] % self._stride == 0:
            self._marks.append(usual)
            if len(self._marks) > _MARKS_MOST:
                self._marks, self._stride = self._marks[::2], 2 * self._stride

    def add_span(self, span: Entry) -> None:
        if span.step > self.start_step and span.span != STARTUP and span.step != self.stuck_step:
            self._add_turn(str(span.span), span.step, span.duration_s)

    def end(self) -> None:
        """A recording may be kept long after its end, and needs its steps no more."""
        if self._recent:
            self._last = self.read(), self._keep_to_the_plan(self._recent_steps())
            self._recent.clear()

    def read(self) -> Pace:
        if self._last:
            # A short loop ends before the writer's thread has found its place in the job.
            pace, has_kept = self._last
            return replace(pace, steps_before=self._uncounted, total_steps=self._total_steps([]) if has_kept else None)
        steps = self._recent_steps()
        phase_s = mean_phase_s(steps)
        losses = [loss for step in steps if (loss := step.loss) is not None]
        # Whether it is finite now matters more than whether it was.
        finite = [loss for loss in losses if math.isfinite(loss)] if losses and math.isfinite(losses[-1]) else []
        total = self._total_steps(steps)
        return Pace(
            steps_done=self._line.steps_done,
            steps_before=self._uncounted,
            total_steps=total,
            eta_s=self._eta_s(total, steps),
            step_s=sum(phase_s.values()) if steps else None,
            samples_per_s=rate_per_s(steps, "samples"),
            tokens_per_s=rate_per_s(steps, "tokens"),
            loss=sum(finite) / len(finite) if finite else losses[-1] if losses else None,
            phase_s=phase_s,
        )

    def eta_s(self) -> float | None:
        """Without the rest of `read`, for each of the loggers' points."""
        steps = self._recent_steps()
        return self._eta_s(self._total_steps(steps), steps)

    @property
    def _uncounted(self) -> int:
        return max(0, (self._steps_before() or 0) - self.start_step)

    def _add_turn(self, name: str, step: int, time_s: float) -> None:
        self._turns.setdefault(name, _Turns(step, step)).add(step, time_s)

    def _recent_steps(self) -> list[Entry]:
        steps = list(self._recent)
        if not steps:
            return []
        warm_from = self.start_step + warmup_steps(steps[-1].step - self.start_step)
        from_s = steps[-1].start_s - _RECENT_S
        return steps[bisect_left(steps, True, key=lambda step: step.step > warm_from and step.start_s >= from_s) :]

    def _total_steps(self, steps: list[Entry]) -> int | None:
        """None once the run has shown that the plan does not hold."""
        plan, uncounted = self._job.plan, self._uncounted
        if plan.total_steps is None or self._line.steps_done + uncounted > plan.total_steps:
            return None
        return plan.total_steps - uncounted if self._keep_to_the_plan(steps) else None

    def _keep_to_the_plan(self, steps: list[Entry]) -> bool:
        most = self._job.plan.batches_a_step
        return not most or all(step.micro_batches <= most for step in steps)

    def _eta_s(self, total: int | None, steps: list[Entry]) -> float | None:
        line, plan, marks, done = self._line, self._job.plan, self._marks, self._line.steps_done
        left_s = None if plan.until_s is None else max(0.0, plan.until_s - line.now_s())
        # The later half of the run: long enough to hold what is rare, and a slowdown soon shows.
        (before, before_s), (count, time_s) = marks[(len(marks) - 1) // 2], self._usual
        if total is None or count == before or not steps:
            return left_s if total is None else None
        step_s = (time_s - before_s) / (count - before)
        each_s = {name: turns.each_s for name, turns in self._turns.copy().items()}
        if VALIDATION not in each_s and plan.validation_steps:
            passes_s = sum(time_s for phase, time_s in mean_phase_s(steps).items() if phase in (DATA, H2D, FORWARD))
            each_s[VALIDATION] = plan.validation_batches * passes_s / max(1, steps[-1].micro_batches)
        eta_s = (total - done) * step_s + sum(s * self._turns_left(name, total, done) for name, s in each_s.items())
        entry = line.entry
        under_way_s = each_s.get(entry.span, 0.0) if entry.span else 0.0 if entry.complete else step_s
        eta_s = max(0.0, eta_s - min(under_way_s, line.now_s() - entry.start_s))
        return eta_s if left_s is None else min(eta_s, left_s)

    def _turns_left(self, name: str, total: int, done: int) -> int:
        count, last_step = self._by_rhythm(name, total, done)
        return count + (name in self._job.plan.ends_with and last_step < total - _NEARLY)

    def _by_rhythm(self, name: str, total: int, done: int) -> tuple[int, float]:
        """How many turns are left, and the step of the last."""
        planned, turns = self._job.plan.validation_steps if name == VALIDATION else None, self._turns.get(name)
        if turns is None:
            count = math.floor(total / planned + _NEARLY) if planned else 0
            return (count - math.floor(self.start_step / planned), count * planned) if planned else (0, 0)
        if turns.last_step >= total:
            return 0, total
        if turns.count > 1:
            period = (turns.last_step - turns.first_step) / (turns.count - 1)
        else:
            period = planned or turns.last_step - self.start_step - (name == _EPOCH)
        if done - turns.last_step > _LATE * period:
            return math.floor((total - done) * (turns.count - 1) / (done - self.start_step)), done
        count = math.floor((total - turns.last_step) / period + _NEARLY * (name != _EPOCH))
        return count, turns.last_step + count * period
