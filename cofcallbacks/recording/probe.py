"""What a callback adds to a recording."""

import math
from typing import TYPE_CHECKING

from cofcallbacks.recording.scalars import Scalars, Window

if TYPE_CHECKING:
    from cofcallbacks.recording.recording import Recorder


class Probe:
    """The recorder calls these on the training thread, and switches off a probe that raises."""

    name: str
    recorder: "Recorder"
    wake_step: float = math.inf
    # While true, `boundary` is called at every boundary. Change it in `start` or `wake`.
    watching = False
    watches_spans = False
    # Another callback brought it along. One that the user asked for takes its place.
    implied = False

    def prepare(self) -> None:
        """Before the time line starts."""

    def start(self) -> None:
        """Once the time line runs."""

    def wake(self, step: int) -> None:
        """At the start of `wake_step`, which this must move on."""

    def boundary(self, ended: str, entering: str) -> None:
        """Between two phases."""

    def scalars(self, window: Window) -> Scalars:
        return {}

    def loops_ended(self) -> None:
        """No step follows, though the trainer has still to tidy up."""

    def finish(self, status: str) -> None:
        """After the time line has ended."""

    def release(self) -> None:
        """Stop whatever was started. Always called, also after a failure, and perhaps twice."""
