"""Time in which nothing trains: waiting for data, validating, saving."""

from cofcallbacks.analysis.findings.case import LOST_LEAST_S, Case, Finding
from cofcallbacks.analysis.wording import duration
from cofcallbacks.schema import CHECKPOINT, DATA, VALIDATION


def slow_input(case: Case) -> Finding | None:
    usual, words = case.usual, case.words
    if usual.empty or not case.phases_are_true:
        return None
    wait_s, step_s, lost_s = usual["data_s"].mean(), usual["step_s"].mean(), case.over_the_run_s(DATA)
    if not (wait_s >= 0.002 and wait_s >= 0.15 * step_s and lost_s >= LOST_LEAST_S / 2):
        return None
    name, workers = (
        words.pick("num_workers", "dataloader_num_workers"),
        words.value("num_workers", "dataloader_num_workers"),
    )
    if workers == 0:
        advice = f"`{name}` is 0, so batches are made between steps. Raise it, to 4 for a start."
    elif workers:
        cpus = case.summary["environment"].get("usable_cpus")
        advice = (
            f"`{name}` is {workers}, on {cpus} CPUs. Raise it if CPUs are spare, or prepare the samples beforehand."
        )
    else:
        advice = "Load in worker processes, or prepare the samples beforehand."
    evidence = f"A step waits {duration(wait_s)} for data, {wait_s / step_s:.0%} of its {duration(step_s)}."
    return Finding("input", None, case.speedup(lost_s), evidence, advice)


def _large_share(case: Case, phase: str, share_least: float, advice: str) -> Finding | None:
    lost_s = case.summary["time_s"][phase] or 0.0
    if lost_s < LOST_LEAST_S or lost_s < share_least * case.wall_s:
        return None
    spans = case.rows.phase_spans
    times = spans.loc[spans["name"] == phase, "step"].nunique()
    evidence = f"{phase.capitalize()} took {duration(lost_s)}, {lost_s / case.wall_s:.0%} of the run"
    evidence += f", at {times} of {case.summary['steps']} steps." if times else "."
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
