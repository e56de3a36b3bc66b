"""A job that is stuck, or was and went on, as a finding."""

import math
from collections import defaultdict
from collections.abc import Sequence

from cofcallbacks.analysis.advice.on_hangs import Evidence, Remedy
from cofcallbacks.analysis.findings.blame import place_name
from cofcallbacks.analysis.findings.case import Case, Figures, Finding
from cofcallbacks.analysis.findings.culprit import verdict_on, waits_for_others
from cofcallbacks.analysis.live import DEAD, ENDED, STUCK, Liveness
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.standstill import Saved, Stand, may_have_hung, past_stands, stands
from cofcallbacks.analysis.summary_types import Place
from cofcallbacks.analysis.wording import some
from cofcallbacks.schema import CHECKPOINT
from cofcallbacks.schema.live import IDLE, STOPPED, HangRow, WaitRow
from cofcallbacks.store.reader import Segment


def _named(ranks: Sequence[Stand], of: int) -> str:
    if of == 1:
        return "the training"
    return f"rank {ranks[0].rank}" if len(ranks) == 1 else f"ranks {some([str(s.rank) for s in ranks], ', ', 6)}"


def _at(row: HangRow | None) -> str:
    if row is None or not (row.file or row.call):
        return ""
    return f", at {place_name(row.file, row.line or 0)} in {row.function}" if row.file else f", within {row.call}"


def _op(stand: Stand) -> str:
    return stand.collective.op if stand.collective else "a collective"


def _busy_worker(stand: Stand) -> HangRow | None:
    workers = sorted(stand.workers, key=lambda row: (row.state != STOPPED, row.file is None))
    return next((row for row in workers if row.state == STOPPED or (row.stack and row.doing != IDLE)), None)


def _most_alike(ranks: Sequence[Stand], fewest: bool = False) -> Sequence[Stand]:
    alike: dict[tuple[str, str, str], list[Stand]] = defaultdict(list)
    for stand in ranks:
        alike[_op(stand), stand.phase, _at(stand.thread)].append(stand)
    return (min if fewest else max)(alike.values(), key=len, default=[])


def _wait(ranks: Sequence[Stand]) -> str:
    return "waits" if len(ranks) == 1 else "wait"


def _of_the_blamed(segment: Segment, blamed: Sequence[Stand], said: Evidence) -> Figures:
    first, status = blamed[0], segment.statuses.get(blamed[0].rank)
    process = status.beat.process if status and status.beat else None
    return {
        "who": _named(blamed if said is Evidence.ALL_WAIT else blamed[:1], segment.ranks),
        "step": first.step,
        "phase": first.phase,
        "at": _at(first.thread),
        "op": _op(first),
        "host": process.host if process else None,
        "pid": process.pid if process else None,
        "wait": _wait(blamed),
    }


def _more(found: Finding, evidence: Evidence, figures: Figures) -> Finding:
    return found._replace(evidence=[*found.evidence, evidence], figures={**found.figures, **figures})


def _places(row: HangRow | None) -> list[Place]:
    if row is None or not row.file:
        return []
    return [Place(file=row.file, line=row.line or 0, function=row.function or "", share=None)]


def _with_its_workers(found: Finding, stand: Stand) -> Finding:
    if (worker := _busy_worker(stand)) is None:
        are_idle = stand.workers and all(row.doing == IDLE for row in stand.workers)
        return _more(found, Evidence.WORKERS_IDLE, {}) if are_idle else found
    figures: Figures = {"worker": worker.pid, "worker_at": _at(worker).removeprefix(",")}
    found = found._replace(where=[*_places(worker), *found.where])
    if worker.state != STOPPED:
        return _more(found, Evidence.WORKER_STANDS, figures)
    return _more(found, Evidence.WORKER_STOPPED, figures | {"pid": worker.pid})._replace(remedies=[Remedy.CONTINUE])


def _with_the_others(found: Finding, segment: Segment, others: Sequence[Stand]) -> Finding:
    first = others[0]
    if {Evidence.SKIPPED, Evidence.WENT_AHEAD} & set(found.evidence):  # The line to mend is the one that it left out.
        found = found._replace(where=[*_places(first.thread), *found.where])
    figures: Figures = {"others": _named(others, segment.ranks), "wait": _wait(others), "others_op": _op(first)}
    figures |= {"others_phase": first.phase, "others_step": first.step, "others_at": _at(first.thread)}
    return _more(found, Evidence.OTHERS_WAIT, figures)


def _finding(kind: str, opening: Evidence, segment: Segment, ranks: Sequence[Stand]) -> Finding:
    blamed, said, remedy = verdict_on(ranks)
    all_wait = said is Evidence.ALL_WAIT
    blamed = blamed if all_wait else _most_alike(blamed, fewest=True)
    first, figures = blamed[0], _of_the_blamed(segment, blamed, said)
    figures["stuck_s"] = max(stand.idle_s for stand in ranks if stand.state not in (DEAD, ENDED) or stand is first)
    rank, where = None if all_wait and len(blamed) > 1 else first.rank, _places(first.thread)
    found = Finding(kind, [opening, said], [remedy], figures, rank=rank, where=where, as_bad_as=math.inf)
    if said is Evidence.IN_LOADER:
        found = _with_its_workers(found, first)
    if len(blamed) > 1 and not all_wait:
        found = _more(found, Evidence.SO_DO, {"alike": _named(blamed[1:], segment.ranks)})
    if others := _most_alike([stand for stand in ranks if waits_for_others(stand) and stand not in blamed]):
        found = _with_the_others(found, segment, others)
    if said is Evidence.ENTERED_ANOTHER:
        came_early = [Remedy.OR_FEWER_STEPS] if others and first.step < others[0].step else []
        return found._replace(remedies=[remedy if found.where else Remedy.FIND_THE_EXTRA_CALL, *came_early])
    if remedy is Remedy.MEND_THE_LINE and not found.where:
        return found._replace(remedies=[Remedy.SEE_THE_STACKS])
    return found


def _with_a_lone_save(found: Finding, rows: Rows, ranks: Sequence[Stand]) -> Finding:
    """Its barrier has met one of the others' collectives, so the job hangs only at some later one."""
    spans = rows.table("spans")
    saves = spans[spans["name"] == CHECKPOINT].groupby("rank")["step"].agg(["size", "max"])
    counts = [int(saves["size"].get(stand.rank, 0)) for stand in ranks]
    if not (savers := [stand for stand, count in zip(ranks, counts, strict=True) if count > min(counts)]):
        return found
    figures: Figures = {"savers": _named(savers, len(ranks)), "saved_step": int(saves["max"][savers[0].rank])}
    return _more(found, Evidence.SAVED_ALONE, figures)._replace(remedies=[Remedy.SAVE_ON_ALL], rank=savers[0].rank)


def hang(rows: Rows, now: Liveness) -> Finding | None:
    if not may_have_hung(rows.segment, now) or not (ranks := stands(rows.segment, now, Saved(rows))):
        return None
    found = _finding("hang", Evidence.IS_STUCK if now.live == STUCK else Evidence.WAS_STUCK, rows.segment, ranks)
    if Evidence.ENTERED_ANOTHER in found.evidence and rows.manifest.framework == "lightning":
        if not found.where:
            return _with_a_lone_save(found, rows, ranks)
        if found.figures["phase"] == CHECKPOINT != found.figures.get("others_phase"):
            return found._replace(remedies=[Remedy.SAVE_ON_ALL])
    if now.live != STUCK and found.remedies[0] in (Remedy.CONTINUE, Remedy.LOOK_FROM_OUTSIDE):
        return found._replace(remedies=[Remedy.SEE_THE_STACKS])
    return found


def is_a_symptom(found: Finding, hung: Finding) -> bool:
    """Where an error or a signal ended the hang, its time is in a row, and so other rules find it."""
    step, own_step = found.figures.get("step"), hung.figures["step"]
    is_then = isinstance(step, int) and isinstance(own_step, int) and abs(step - own_step) <= 1
    return (found.kind == "stall" and is_then) or found.kind == hung.figures["phase"]


def went_on(case: Case) -> Finding | None:
    """A hang that ended by itself is a stall, whose cause was saved."""
    segment = case.rows.segment
    if not segment.files(WaitRow.table) or not (times := past_stands(segment, Saved(case.rows))):
        return None
    times_s = [max(stand.idle_s for stand in ranks) for ranks in times]
    found = _finding("stall", Evidence.WENT_ON, segment, times[times_s.index(max(times_s))])
    evidence = [*found.evidence, *([Evidence.AND_AGAIN] if len(times) > 1 else [])]
    is_a_line = found.remedies[0] in (Remedy.MEND_LOADING, Remedy.MEND_THE_LINE)
    lost_s = min(sum(times_s), case.running_s)
    phase = str(found.figures["phase"])
    shown_s = {
        "stall": (case.excess_s(case.stalls) * case.stalls["weight"]).sum(),
        phase: case.phase_s(phase),
        "hot_spot": case.phase_s(phase),
    }
    return found._replace(
        evidence=evidence,
        remedies=[found.remedies[0] if is_a_line else Remedy.SEE_THE_STACKS, Remedy.ALLOW_LONGER],
        figures={**found.figures, "stalls": len(times), "lost_s": lost_s},
        lost_s=lost_s,
        explains=[kind for kind, time_s in shown_s.items() if lost_s > time_s / 2],
    )
