"""Whoever follows a loop in this process, and must stand back while another recording runs. It loads no torch."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from cofcallbacks.recording.job import Job
    from cofcallbacks.recording.recording import Recording


class Bystander(Protocol):
    def make_way(self, job: Job) -> float:
        """A trainer is about to record. Returns the seconds before now that belong to its start-up."""

    def follow(self, recording: Recording) -> None:
        """The trainer's recording has started."""

    def name_phase(self, name: str) -> None:
        """The script is about to give its time to this phase."""

    def leave_process(self) -> None:
        """In a forked child, which is a loader's worker."""


# Innermost last. Only that one listens.
bystanders: list[Bystander] = []


def _leave_process() -> None:
    while bystanders:
        bystanders.pop().leave_process()


os.register_at_fork(after_in_child=_leave_process)
