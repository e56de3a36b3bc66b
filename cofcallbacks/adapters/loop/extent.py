"""Whether a script is still in its training loop. What it does afterwards may take as long as it likes."""

import threading

from cofcallbacks.sampling.frame import Frame, Stack, glance
from cofcallbacks.sampling.places import is_users_file
from cofcallbacks.sampling.source import loop_around


class Extent:
    def __init__(self, is_marked: bool) -> None:
        """`is_marked`: the script has said that a training begins."""
        self._is_marked = is_marked
        self._training: list[Frame] | None = None

    def note_training(self) -> None:
        """From within the first backward pass."""
        self._training = [frame for frame in glance(threading.get_ident()) if is_users_file(frame.file)]

    def holds(self, stack: Stack) -> bool:
        """A call into torch counts wherever it is made, as for a second loop or a last barrier."""
        if any("/torch/" in frame.file and "/torch/multiprocessing/" not in frame.file for frame in stack):
            return True
        if self._training is None:
            return self._is_marked
        loops = [(each.file, lines) for each in self._training if (lines := loop_around(each.file, each.line))]
        return not loops or any(frame.file == file and frame.line in lines for frame in stack for file, lines in loops)
