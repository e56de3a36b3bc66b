"""One rank's part of a segment: its status, and the writer that takes its rows."""

import os
from collections.abc import Callable, Mapping

from msgspec import structs
from torch import Tensor

from cofcallbacks.devices.environment import quick_environment
from cofcallbacks.errors import give_up
from cofcallbacks.masking import mask
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.rendezvous import Rendezvous
from cofcallbacks.schema import FORMAT, STARTUP
from cofcallbacks.schema.facts import Facts
from cofcallbacks.schema.status import Manifest, RankStatus, Setting
from cofcallbacks.schema.tables import TABLES, Row, TimedCollectiveRow
from cofcallbacks.store.writer import Place, RecordWriter


def _plain(values: Mapping[str, object]) -> dict[str, Setting]:
    """Subclasses, such as numpy's floats and enums, become the plain value, since the encoder takes no other."""
    plain: dict[str, Setting] = {}
    for name, value in values.items():
        if isinstance(value, str):
            plain[str(name)] = str.__str__(value)
        elif isinstance(value, int | float):
            plain[str(name)] = next(kind(value) for kind in (bool, int, float) if isinstance(value, kind))
    return plain


class RankRecord:
    """Rows wait in memory until `open`. The status is written at every flush, with `progress` laid over it."""

    def __init__(self, job: Job) -> None:
        self.status = RankStatus("unfinished", 0, STARTUP, 0.0, ranks=job.ranks, calls=0, unseen=dict(job.unseen))
        self.status.launched = bool(os.environ.get("COF_PROVIDERS"))
        self.progress: Callable[[RankStatus], RankStatus] = structs.replace
        self.writer = RecordWriter(Rendezvous(job).locate, lambda: self.progress(self.status), job.ranks)
        self.was_opened = False
        # How often the rank has been overdue.
        self.waits = 0
        self.add_settings(job.settings)

    @property
    def place(self) -> Place | None:
        """Where the record is, if all of it has been written."""
        return self.writer.place if self.writer.failure is None else None

    def open(self, job: Job, start_s: float) -> None:
        """Also after the writer was closed, to go on with the same files."""
        if job.rank == 0 and not self.was_opened:
            # Not on the writer's thread: a loader that forks while git runs would keep git's pipes open.
            environment = {**quick_environment(), "accelerator_model_name": job.device.name}
            self.writer.manifest = Manifest(
                *(FORMAT, start_s, job.framework, job.stage, job.ranks, job.data_ranks),
                clock=job.device.clock,
                device_kind=job.device.kind,
                environment=environment,
            )
        self.was_opened = True
        self.writer.open()

    def add_row(self, row: Row) -> None:
        if row.table not in TABLES and row.table not in self.status.tables and type(row) is not TimedCollectiveRow:
            self.status.tables[row.table] = row.columns()
        self.writer.add(row.table, row)

    def publish(self, facts: Facts) -> None:
        self.status.facts[facts.key] = facts

    def withdraw(self, kind: type[Facts]) -> None:
        self.status.facts.pop(kind.key, None)

    def lack(self, key: str, reason: str | None) -> None:
        """Say why `key` is not measured. None takes that back."""
        if reason is None:
            self.status.unmeasured.pop(key, None)
        else:
            self.status.unmeasured[key] = str(reason)

    def save(self, write_file: Callable[[Place], None]) -> None:
        """Have the writer's thread put a whole file into the record."""
        self.writer.save(write_file)

    def at_each_flush(self, look: Callable[[Place], None]) -> None:
        self.writer.looks.append(look)

    def add_settings(self, settings: Mapping[str, object]) -> None:
        self.status.settings.update(_plain(mask(_plain(settings))))

    def add_metrics(self, metrics: Mapping[str, object]) -> None:
        """Reads any tensor of one element, and so waits for its device."""
        scalars = {name: _scalar(value) for name, value in metrics.items()}
        self.status.metrics.update(_plain({name: v for name, v in scalars.items() if not isinstance(v, str)}))

    def note_failure(self, key: str, what: str, error: Exception) -> None:
        self.lack(key, mask(give_up(what, error)))


def _scalar(value: object) -> object:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
