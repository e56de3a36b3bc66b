"""Times each callback's and logger's calls, by name. An adapter says where they begin and end."""

import inspect
from collections import defaultdict

from msgspec.structs import replace

from cofcallbacks.masking import mask_text
from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.rank_record import RankRecord
from cofcallbacks.recording.timeline import Timeline
from cofcallbacks.sampling.places import is_users_file
from cofcallbacks.schema.code import HookCallsRow

# The classes whose hooks are empty, in either trainer.
_BASES = ("Callback", "TrainerCallback", "ModelHooks", "DataHooks", "CheckpointHooks")
_INTERVALS_S = (2.0, 60.0)


def _in_phase_s(line: Timeline, entry: Entry, phase: str, now_s: float) -> float:
    return entry.host_s.get(phase, 0.0) + (now_s - line.last_s if entry is line.entry and phase == line.phase else 0.0)


class Hook:
    """One method of one class. On a device this is the host's time, which holds any wait for the device."""

    def __init__(self, line: Timeline, row: HookCallsRow) -> None:
        self._line, self.row = line, row
        self._begun: list[tuple[float, Entry, str, float]] = []
        # By phase: the calls, their seconds, and those of them that stayed in the phase.
        self.totals: dict[str, list[float]] = defaultdict(lambda: [0, 0.0, 0.0])

    def begin(self) -> None:
        line = self._line
        now_s, entry, phase = line.now_s(), line.entry, line.phase
        self._begun.append((now_s, entry, phase, _in_phase_s(line, entry, phase, now_s)))

    def end(self) -> None:
        if self._begun:
            now_s, (start_s, entry, phase, before_s) = self._line.now_s(), self._begun.pop()
            totals = self.totals[entry.owner(phase)]
            totals[0] += 1
            totals[1] += now_s - start_s
            totals[2] += max(0.0, _in_phase_s(self._line, entry, phase, now_s) - before_s)


class HookTimes:
    def __init__(self, line: Timeline, record: RankRecord) -> None:
        self._line, self._record = line, record
        self._hooks: dict[tuple[str, str], Hook] = {}
        self.due_s = line.last_s + _INTERVALS_S[0]

    def of(self, owner: object, method: str, kind: str) -> Hook | None:
        """None where the owner is ours, or leaves that hook empty. The owner is not kept."""
        name = type(owner).__name__
        function = inspect.getattr_static(owner, method, None)
        base = next((base for base in type(owner).__mro__ if vars(base).get(method) is function), None)
        if not callable(function) or type(owner).__module__.startswith("cofcallbacks."):
            return None
        if base and base.__name__ in _BASES and base.__module__.startswith(("lightning", "pytorch_l", "transformers")):
            return None
        if (name, method) not in self._hooks:
            row = HookCallsRow(0, name, method, kind, "", 0, 0.0, 0.0)
            code = getattr(inspect.unwrap(function), "__code__", None)
            if code and is_users_file(code.co_filename):
                row.file, row.line = mask_text(code.co_filename), code.co_firstlineno
            self._hooks[name, method] = Hook(self._line, row)
        return self._hooks[name, method]

    def write(self) -> None:
        """What has come since the last time."""
        line = self._line
        self.due_s = line.last_s + min(max(line.elapsed_s / 2, _INTERVALS_S[0]), _INTERVALS_S[1])
        for hook in self._hooks.values():
            for phase, (calls, all_s, phase_s) in hook.totals.items():
                times_s = {"seconds": round(all_s, 7), "phase_s": round(phase_s, 7)}
                self._record.add_row(replace(hook.row, step=line.steps_done, phase=phase, calls=calls, **times_s))
            hook.totals.clear()
