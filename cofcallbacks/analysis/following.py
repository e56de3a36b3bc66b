"""A record that is opened again and again while it grows."""

from pathlib import Path

from cofcallbacks.analysis.reading import InPieces
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.run import Run
from cofcallbacks.store.run_name import SegmentChoice


class Following:
    """Each line of the tables is read once. A file that was cut or replaced, or a new phase, starts its table anew."""

    def __init__(self, record: Path) -> None:
        self._record = record
        self._number: int | None = None
        self._reading = InPieces(is_followed=True)

    def run(self, segment: SegmentChoice = None) -> Run:
        """As it stands now."""
        run = Run(self._record, segment)
        if run.rows.segment.number != self._number:
            self._number, self._reading = run.rows.segment.number, InPieces(is_followed=True)
        run.rows = Rows(run.rows.segment, self._reading)
        return run
