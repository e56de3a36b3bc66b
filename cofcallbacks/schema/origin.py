"""Where a training took up its work. Rank 0 writes it beside the segment's manifest."""

from msgspec import Struct

FILE = "origin.json"


class Link(Struct, frozen=True):
    # Relative to this record, so that both can be moved together.
    record: str
    segment: int
    # A folder that was deleted may have been made again, with another segment of that number.
    start_s: float | None


class Origin(Struct):
    working_folder: str
    # Within the record, the TensorBoard run that gets its curves.
    curves: str
    has_begun: bool = False
    # How many of its job's steps were done before its first. None where that cannot be known.
    steps_before: int | None = None
    # The same, as its own rows count. A loop's begin at 1 in every process.
    counted_before: int = 0
    # The earlier segments of its job, the first one first.
    continues: tuple[Link, ...] = ()
