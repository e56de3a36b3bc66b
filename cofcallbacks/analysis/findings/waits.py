"""Time in which nothing trains: waiting for data, validating, saving."""

from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Finding
from cofcallbacks.analysis.wording import duration
from cofcallbacks.schema import CHECKPOINT, DATA, OTHER, VALIDATION


def _input_advice(case: Case) -> str:
    names = ("num_workers", "dataloader_num_workers")
    name, workers, usual = case.words.pick(*names), case.words.value(*names), case.usual
    at_restarts = usual.loc[usual["epoch_start"], "data_s"].sum() / usual["data_s"].sum()
    if workers and at_restarts > 0.8 and not case.words.value("persistent_workers", "dataloader_persistent_workers"):
        return case.words.lasting_workers()
    if workers == 0:
        advice = f"`{name}` is 0, so batches are made between steps. Raise it, to 4 for a start."
    elif workers:
        cpus = case.summary["environment"].get("usable_cpus")
        advice = (
            f"`{name}` is {workers}, on {cpus} CPUs. Raise it if CPUs are spare, or prepare the samples beforehand."
        )
    else:
        advice = "Load in worker processes, or prepare the samples beforehand."
    if case.summary["settings"].get("iterable_dataset"):
        advice += " First make sure that the IterableDataset shards itself by worker, or each will repeat its samples."
    return advice


def slow_input(case: Case) -> Finding | None:
    usual = case.usual
    if usual.empty or not case.phases_are_true:
        return None
    wait_s, step_s, lost_s = usual["data_s"].mean(), usual["step_s"].mean(), case.over_the_run_s(DATA)
    if not (wait_s >= 0.002 and wait_s >= 0.15 * step_s and lost_s >= LOST_LEAST_S / 2):
        return None
    evidence = f"A step waits {duration(wait_s)} for data, {wait_s / step_s:.0%} of its {duration(step_s)}."
    return Finding("input", None, case.speedup(lost_s), evidence, _input_advice(case))


def _large_share(case: Case, phase: str, share_least: float, advice: str) -> Finding | None:
    # From the summary, which has the span too that a running or killed rank is in.
    lost_s = (case.summary["time_s"][phase] or 0.0) - case.outside_steps(phase, "own_s")
    if lost_s < LOST_LEAST_S or lost_s < share_least * case.wall_s:
        return None
    times = int(case.outside_steps(phase, "times"))
    evidence = f"{phase.capitalize()} took {duration(lost_s)}, {case.share(lost_s)}"
    evidence += f", at {min(times, case.summary['steps'])} of {case.summary['steps']} steps." if times else "."
    return Finding(phase, None, case.speedup(lost_s), evidence, advice)


def slow_validation(case: Case) -> Finding | None:
    words = case.words
    how_often = words.setting("val_check_interval", "eval_steps")
    if words.value("val_check_interval", "eval_strategy") in (1.0, "epoch"):
        how_often = words.setting("check_val_every_n_epoch", "eval_strategy")
    how_much = words.pick(words.setting("limit_val_batches", ""), "a smaller `eval_dataset`")
    return _large_share(case, VALIDATION, 0.2, f"Validate less often with {how_often}, or on less with {how_much}.")


def slow_checkpoint(case: Case) -> Finding | None:
    by_steps = case.words.value("", "save_strategy") == "steps"
    advice = case.words.pick(
        "Save less often with ModelCheckpoint's `every_n_train_steps` or `every_n_epochs`, or use AsyncCheckpointIO.",
        f"Save less often with {case.words.setting('', 'save_steps' if by_steps else 'save_strategy')}, "
        "or save less with `save_only_model`.",
    )
    return _large_share(case, CHECKPOINT, 0.15, advice)


def slow_other(case: Case) -> Finding | None:
    between_s, within_s = case.outside_steps(OTHER, "total_s"), case.over_the_run_s(OTHER)
    lost_s = between_s + within_s
    # The floor for a step keeps out the trainer's own bookkeeping, which is most of a tiny model's time.
    if not case.phases_are_true or lost_s < max(2.0, 0.3 * case.wall_s, 0.02 * case.summary["steps"]):
        return None
    evidence = f"Logging, callbacks and hooks took {duration(lost_s)}, {case.share(lost_s)}"
    evidence += f", most of it {'within steps' if within_s > between_s else 'between or after epochs'}."
    return Finding(OTHER, None, case.speedup(lost_s), evidence, 'Find the slow one with `with coftimer("name"):`.')
