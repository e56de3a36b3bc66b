"""Decides when to look at what holds the memory, and finds the phase in which that grows."""

import inspect
import types
from collections import Counter
from collections.abc import Iterator, Sequence

from cofcallbacks.devices import workers
from cofcallbacks.devices.memory import Memory, MemoryReading
from cofcallbacks.probes.holders.evaluation import EvaluationWatch
from cofcallbacks.probes.holders.ledger import Ledger
from cofcallbacks.probes.holders.look import Extent, extent_now, starts_of
from cofcallbacks.probes.holders.roots import Root, frames_from, frames_of_error
from cofcallbacks.recording.budget import Account
from cofcallbacks.recording.probe import Context
from cofcallbacks.schema.holders import EVALUATIONS, DatasetObjects, Holder, HolderFacts

LOOKS = Account("looks", 0.0002, 1.0)
# By then the gradients and the optimizer's state exist.
_SETTLED_STEPS = 2
# A second look follows soon, before an epoch's end can empty the container.
_PAIR_STEPS = 2
_FOLLOWED_STEPS = 2
_FOLLOWED_HOLDERS = 2
_FOLLOWED_BOUNDARIES_MOST = 400


class HolderSearch:
    """The memory probe tells it of each reading between steps, and of each boundary that it sees."""

    def __init__(self, context: Context, memory: Memory, device_kind: str | None) -> None:
        self.context = context
        self._steps, self._evaluations = Ledger(device_kind), Ledger(device_kind)
        self._watch = EvaluationWatch(memory, self._evaluations, self._publish)
        self._evaluation: str | None = None
        self._dataset: DatasetObjects | None = None
        self._knows_dataset = False
        self._second_look_step: int | None = None
        self._follow_until_step = 0
        self._boundaries_left = _FOLLOWED_BOUNDARIES_MOST
        self._extents: dict[str, Extent | None] = {}
        self._phases: dict[str, Counter[str]] = {}
        self._published_steps = self._steps.worst()

    @property
    def has_found(self) -> bool:
        return bool(self._steps.holders)

    @property
    def between_steps(self) -> tuple[Holder, ...]:
        return self._published_steps

    def wants_boundaries(self, step: int) -> bool:
        return step < self._follow_until_step

    def wants_next_step(self, step: int) -> bool:
        return self._second_look_step is not None or self.wants_boundaries(step)

    def rested(self, reading: MemoryReading, step: int, steps_done: int) -> None:
        if steps_done < _SETTLED_STEPS:
            return
        is_second = self._second_look_step is not None and step >= self._second_look_step
        has_risen = self._steps.has_risen(reading) and self._second_look_step is None
        self._second_look_step = None if is_second else self._second_look_step
        if (is_second or has_risen) and self.context.cost.allows(LOOKS):
            self._look(self._steps, reading, self._frames())
            if not is_second and not any(holder.grew_last_time for holder in self._steps.holders.values()):
                self._second_look_step = step + _PAIR_STEPS
            if self._unplaced():
                self._follow_until_step, self._extents = step + _FOLLOWED_STEPS, {}
        elif not self._knows_dataset and workers.started_processes():
            # Whether workers copy the dataset shows only later, in their own memory.
            self._look(Ledger(None), reading, self._frames())

    def boundary(self, ended: str | None, entering: str | None) -> None:
        """`ended` is None where several phases have passed since the last call."""
        if self._evaluation and entering != self._evaluation:
            self._end_evaluation()
        self._follow(ended)
        if entering in EVALUATIONS and self._evaluation is None:
            self._evaluation = entering
            self._watch.begin(self.context.job.model, self.context.at.step_number)

    def finish(self, reading: MemoryReading | None, ran_out: bool) -> None:
        """A last look, where there is an earlier one to hold it against."""
        ledger = self._evaluations if self._evaluation and ran_out else self._steps
        self._end_evaluation()
        if reading and ledger.last and (ran_out or (ledger.has_risen(reading, 0.5) and not ledger.is_sure)):
            self._look(ledger, reading, [*self._frames(), *(frames_of_error() if ran_out else ())])

    def release(self) -> None:
        self._watch.end()
        self._evaluation = None
        self._steps.begin_anew()
        self._evaluations.begin_anew()

    def _frames(self) -> list[types.FrameType]:
        # Not from this frame, which would then refer to itself, and keep the stack alive until a collection.
        return frames_from(inspect.currentframe())[:-1]

    def _starts(self, frames: Sequence[types.FrameType]) -> Iterator[Root]:
        return starts_of(self.context.job.model(), frames)

    def _look(self, ledger: Ledger, reading: MemoryReading, frames: Sequence[types.FrameType]) -> None:
        with self.context.cost.timed(LOOKS):
            ledger.look(self._starts(frames), reading, self.context.at.step_number)
        if not self._knows_dataset and ledger.last:
            self._knows_dataset, self._dataset = True, ledger.last.dataset
        self._publish_steps()

    def _end_evaluation(self) -> None:
        phase, self._evaluation, looking_s = self._evaluation, None, self._watch.end()
        self.context.cost.total_s += looking_s
        self.context.at.entry.own_s += 0.0 if self.context.at.entry.closed else looking_s
        if error := self._watch.error:
            self._watch.error = None
            raise error
        if phase and self._evaluations.holders:
            for holder in self._evaluations.holders.values():
                holder.phase = holder.phase or phase
            self._publish()

    def _unplaced(self) -> list[str]:
        """Those whose phase is still to be found."""
        holders = self._published_steps
        worst = [*holders[:_FOLLOWED_HOLDERS], *(holder for holder in holders if holder.keeps_graphs)]
        return [holder.owner for holder in worst[: 2 * _FOLLOWED_HOLDERS] if holder.phase is None]

    def _follow(self, ended: str | None) -> None:
        if not self._published_steps or self._boundaries_left <= 0:
            return
        is_in_followed_step = self.context.at.step_number <= self._follow_until_step
        owners = list(dict.fromkeys([*(self._extents if is_in_followed_step else ()), *self._unplaced()]))
        self._boundaries_left -= bool(owners)
        before, self._extents = self._extents, {}
        for owner in owners:
            now = self._extents[owner] = extent_now(self._starts(self._frames()), self._steps.largest[owner])
            was = before.get(owner)
            if ended and now and was and (now.size > was.size or now.has_longer_graph_than(was)):
                phases = self._phases.setdefault(owner, Counter())
                phases[ended] += 1
                self._steps.holders[owner].phase = phases.most_common(1)[0][0]
                self._publish_steps()

    def _publish_steps(self) -> None:
        self._published_steps = self._steps.worst()
        self._publish()

    def _publish(self) -> None:
        """Also on the thread that watches an evaluation."""
        looks = self._steps.looks + self._evaluations.looks
        self.context.out.publish(HolderFacts(looks, self._published_steps, self._evaluations.worst(), self._dataset))
