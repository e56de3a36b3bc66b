"""Time in which nothing trains: waiting for data, validating, saving."""

from cofcallbacks.analysis.advice.on_time import Evidence, Remedy
from cofcallbacks.analysis.advice.voice import Quoted
from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Finding
from cofcallbacks.schema import CHECKPOINT, DATA, OTHER, VALIDATION


def _input_remedy(case: Case) -> list[Remedy]:
    workers, usual = case.setting("num_workers"), case.usual
    at_restarts = usual.loc[usual["epoch_start"], "data_s"].sum() / usual["data_s"].sum()
    if workers and at_restarts > 0.8 and not case.setting("persistent_workers"):
        return [Remedy.LASTING_WORKERS]
    remedy = Remedy.FIRST_WORKERS if workers == 0 else Remedy.MORE_WORKERS if workers else Remedy.USE_WORKERS
    return [remedy, Remedy.SHARD_BY_WORKER] if case.setting("iterable_dataset") else [remedy]


def slow_input(case: Case) -> Finding | None:
    usual = case.usual
    if usual.empty or not case.phases_are_true:
        return None
    wait_s, step_s, lost_s = usual["data_s"].fillna(0).mean(), usual["step_s"].mean(), case.over_the_run_s(DATA)
    if not (wait_s >= 0.002 and wait_s >= 0.15 * step_s and lost_s >= LOST_LEAST_S / 2):
        return None
    figures = {"wait_s": wait_s, "step_s": step_s, "share": wait_s / step_s}
    figures |= {"workers": case.setting("num_workers"), "cpus": case.summary["environment"].get("usable_cpus")}
    return Finding("input", [Evidence.DATA_WAIT], _input_remedy(case), figures, lost_s)


def _compiling_s(case: Case, phase: str) -> float:
    """What the turns in which torch.compile compiled took beyond the others. Fewer turns would not save it."""
    spans = case.rows.outside_spans
    turns = spans[spans["name"] == phase].groupby("step").agg(total_s=("total_s", "sum"), compiled=("compiled", "any"))
    if not turns["compiled"].any():
        return 0.0
    usual_s = 0.0 if turns["compiled"].all() else turns.loc[~turns["compiled"], "total_s"].median()
    return float((turns.loc[turns["compiled"], "total_s"] - usual_s).clip(lower=0).sum())


def _awaited_rank(case: Case, phase: str) -> int | None:
    """The rank that the others waited for most, where their waiting is much of the phase."""
    spans = case.rows.phase_spans[case.rows.phase_spans["name"] == phase]
    waits_s = spans.groupby("waited_for")["duration_s"].sum()
    if waits_s.empty or waits_s.max() < 0.2 * spans["duration_s"].sum():
        return None
    return int(waits_s.index[int(waits_s.argmax())])


def _large_share(case: Case, phase: str, share_least: float, remedy: Remedy) -> Finding | None:
    # From the summary, which has the span too that a running or killed rank is in.
    lost_s = (case.summary["time_s"][phase] or 0.0) - case.outside_steps(phase, "own_s") - _compiling_s(case, phase)
    if phase in case.rows.unseen or lost_s < LOST_LEAST_S or lost_s < share_least * case.wall_s:
        return None
    steps = case.summary["steps"]
    times = min(int(case.outside_steps(phase, "times")), steps)
    evidence = Evidence.PHASE_TOOK_AT_STEPS if times else Evidence.PHASE_TOOK
    figures: Quoted = {"phase": phase, "lost_s": lost_s, "share": case.share(lost_s), "times": times, "steps": steps}
    if (rank := _awaited_rank(case, phase)) is None:
        return Finding(phase, [evidence], [remedy], figures, lost_s)
    remedies = [remedy, Remedy.SHARE_VALIDATION] if phase == VALIDATION else [remedy]
    return Finding(phase, [evidence, Evidence.OTHERS_WAIT], remedies, {**figures, "rank": rank}, lost_s, rank)


def slow_validation(case: Case) -> Finding | None:
    by_epoch = case.setting("validation_schedule") in (1.0, "epoch")
    return _large_share(case, VALIDATION, 0.2, Remedy.VALIDATE_FEWER_EPOCHS if by_epoch else Remedy.VALIDATE_LESS)


def slow_checkpoint(case: Case) -> Finding | None:
    by_steps = case.setting("save_schedule") == "steps"
    return _large_share(case, CHECKPOINT, 0.15, Remedy.SAVE_FEWER_STEPS if by_steps else Remedy.SAVE_LESS)


def slow_other(case: Case) -> Finding | None:
    between_s, within_s = case.outside_steps(OTHER, "total_s"), case.over_the_run_s(OTHER)
    lost_s = between_s + within_s
    # The floor for a step keeps out the framework's own bookkeeping, which is most of a tiny model's time.
    if not case.phases_are_true or lost_s < max(2.0, 0.3 * case.wall_s, 0.02 * case.summary["steps"]):
        return None
    evidence = [Evidence.OTHER_IN_STEPS if within_s > between_s else Evidence.OTHER_BETWEEN_STEPS]
    figures = {"lost_s": lost_s, "share": case.share(lost_s)}
    return Finding(OTHER, evidence, [Remedy.SPLIT_OTHER], figures, lost_s)
