"""Which phases a run has, and their order. Beside ours, a name may be any text of the user's."""

from collections.abc import Iterable

from cofcallbacks.schema import GENERATION, OTHER, PHASES, REWARD, STEP_PHASES
from cofcallbacks.store.reader import Segment

_OURS = (*(phase for phase in PHASES if phase != OTHER), GENERATION, REWARD)


def in_order(*groups: Iterable[str]) -> list[str]:
    """Each once: ours, then the user's by name, and `other` last. So any two runs agree on the order."""

    def place(phase: str) -> tuple[int, str]:
        return _OURS.index(phase) if phase in _OURS else len(_OURS) + (phase == OTHER), phase

    return sorted({phase for group in groups for phase in group}, key=place)


def step_phases(segments: Iterable[Segment]) -> list[str]:
    return in_order(STEP_PHASES, *(status.phases for segment in segments for status in segment.statuses.values()))
