"""A record that is opened again and again while it grows."""

from pathlib import Path

from cofcallbacks.analysis.run import Run
from cofcallbacks.store.run_name import SegmentChoice


class Following:
    def __init__(self, record: Path) -> None:
        self._record = record

    def run(self, segment: SegmentChoice = None) -> Run:
        """As it stands now."""
        return Run(self._record, segment)
