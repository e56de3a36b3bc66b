"""Gathers what a training knows of where it took up its work, and has the writer's thread find the earlier segments."""

import os
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import to_builtins
from torch import Tensor
from torch.optim import SGD

from cofcallbacks.masking import mask
from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.job import Job
from cofcallbacks.recording.rank_record import RankRecord
from cofcallbacks.schema.origin import FILE, Origin
from cofcallbacks.store import curve_folder, paths
from cofcallbacks.store.lineage import Lineage, Start
from cofcallbacks.store.nearby import records_near
from cofcallbacks.store.writer import Place

# What torch.load has read since the last training began. Not a recording's own: a script loads before that starts.
loaded_files: deque[str] = deque(maxlen=32)


def note_load(file: object, mode: object = "rb") -> None:
    name = getattr(file, "name", None) if hasattr(file, "read") else file
    if mode == "rb" and isinstance(name, str | os.PathLike):
        loaded_files.append(os.fsdecode(name))


class Resume:
    def __init__(self, job: Job, record: RankRecord) -> None:
        self._job, self._record = job, record
        self._start: Start | None = None
        self._counted_before = 0
        self._checkpoints: list[str] = []
        self._wants_the_optimizer = False
        # Set by the writer's thread.
        self.origin: Origin | None = None

    @property
    def steps_before(self) -> int | None:
        """The job's steps that were done before this training's first, as far as is known by now."""
        known = self.origin if self.origin and self.origin.has_begun else self._start
        return known.steps_before if known else None

    def open(self) -> None:
        """So that a restart which dies before its first step is known as one."""
        if self._start is None:
            self._look_back()

    def begin(self, steps_done: int, checkpoint: object = None) -> None:
        """A trainer counts on after a resume. A loop does not, so `begin_loop` follows."""
        self._counted_before = steps_done
        self._checkpoints = [os.fsdecode(checkpoint)] if isinstance(checkpoint, str | os.PathLike) else []
        self._learn(Start(steps_done))

    def begin_loop(self, steps_done: int | None) -> None:
        """`steps_done`: where the script has said so."""
        self._checkpoints, self._wants_the_optimizer = list(loaded_files), steps_done is None
        loaded_files.clear()
        self._learn(Start(steps_done, sees_loads=self._record.status.launched))

    def note_optimizer(self, optimizer: object, step: Entry) -> None:
        """Before a loop's first update."""
        if not self._wants_the_optimizer:
            return
        self._wants_the_optimizer = False
        state = getattr(optimizer, "state", None)
        if not isinstance(state, Mapping):
            return
        kept = [each for each in state.values() if isinstance(each, Mapping) and each]
        count = kept[0].get("step") if kept else None
        if type(count) is Tensor and not count.is_cpu:  # As in a fused optimizer.
            if count.numel() == 1 and (copy := self._job.device.read_later(count)) is not None:
                step.on_settled += (lambda has_arrived: self._counted(copy.item()) if has_arrived else None,)
        elif isinstance(count, int | float) or (type(count) is Tensor and count.numel() == 1):
            self._counted(float(count))
        elif kept and kept[0].get("momentum_buffer") is not None:
            self._learn_more(has_stepped=True)
        elif not kept and not (isinstance(optimizer, SGD) and not optimizer.defaults.get("momentum")):
            self._learn_more(has_stepped=False)

    def _counted(self, updates: float) -> None:
        if updates >= 1:
            self._learn(Start(int(updates), is_the_optimizers_count=True, has_stepped=True))
        else:
            self._learn_more(has_stepped=False)

    def _learn_more(self, has_stepped: bool) -> None:
        self._learn((self._start or Start())._replace(has_stepped=has_stepped))

    def _learn(self, start: Start) -> None:
        self._start = start
        self._look_back()

    def _look_back(self) -> None:
        if self._job.rank == 0 and self._job.stage == "fit":
            self._record.save(partial(self._write, self._start))

    def _write(self, start: Start | None, place: Place) -> None:
        if start is not self._start:  # More has been learned since.
            return
        origin = Origin("", paths.TENSORBOARD, start is not None, None, self._counted_before)
        try:
            self._fill_in(origin, start, place)
        except Exception as error:
            self._record.note_failure("job", "finding the job's earlier segments", error)
        paths.write_json(paths.segment_dir(place.record, place.segment) / FILE, to_builtins(origin))
        self.origin = origin

    def _fill_in(self, origin: Origin, start: Start | None, place: Place) -> None:
        working_folder, modified_s = place.record, {}
        with suppress(OSError):  # It has been deleted.
            working_folder = Path.cwd()
        for name in self._checkpoints:
            with suppress(OSError, ValueError):  # A URL, or gone already.
                modified_s[Path(name).resolve()] = Path(name).stat().st_mtime
        origin.working_folder = mask(str(working_folder))
        nearby = partial(records_near, place.record, modified_s, working_folder)
        lineage = Lineage(place.record, origin.working_folder, nearby)
        leg = lineage.leg(place.segment)
        earlier, origin.steps_before = lineage.work_out(leg, start and start._replace(loaded_s=[*modified_s.values()]))
        origin.continues = lineage.links(earlier)
        # Without a place on the job's axis, its points would cut the others off.
        is_placed = start is None or origin.steps_before is not None
        origin.curves = curve_folder.for_training(leg, earlier if is_placed else [])
