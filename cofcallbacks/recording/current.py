"""The recording under way in this process, for the tools placed by hand."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cofcallbacks.recording.recording import Recorder

# Innermost last: a callback may run a trainer of its own.
recorders: "list[Recorder]" = []

# A loader's forked worker has no writer thread, so its rows would only pile up.
os.register_at_fork(after_in_child=recorders.clear)
