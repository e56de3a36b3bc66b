"""Chooses the sentences for each cause of high memory. A finding and the advice after running out share them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cofcallbacks.analysis.advice.on_memory import Evidence, Remedy
from cofcallbacks.analysis.advice.sentences import Sentence
from cofcallbacks.analysis.advice.voice import Quoted
from cofcallbacks.analysis.kept import Kept
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.workers_memory import WorkersGrowth
from cofcallbacks.schema import MIB
from cofcallbacks.schema.holders import Holder, HolderFacts, culprit
from cofcallbacks.schema.status import Setting

PREPROCESS = "preprocess_logits_for_metrics"


class Cause(NamedTuple):
    evidence: Sequence[Sentence]
    remedies: Sequence[Sentence]
    figures: Quoted
    owner: str | None = None

    def after(self, evidence: Sequence[Sentence], figures: Quoted) -> "Cause":
        return self._replace(evidence=[*evidence, *self.evidence], figures={**self.figures, **figures})


LOGITS = Cause([Evidence.LOGITS_GATHERED], [Remedy.PREPROCESS_LOGITS, Remedy.BATCHES_ARE_NO_HELP], {})


def held_by(holder: Holder | None, on_host: bool, is_freed: bool = False) -> Cause:
    if holder is None:
        return Cause([], [Remedy.KEEP_LESS], {})
    figures = {"owner": holder.owner, "parts": ", ".join(f"`{part}`" for part in holder.parts) or None}
    is_by_size = holder.explains(on_host)
    if holder.is_metric and is_by_size:
        evidence = [Evidence.HELD_BY_METRIC]
        remedies = [Remedy.BIN_METRIC, *([] if is_freed else [Remedy.RESET_METRIC])]
    elif "cycle" in holder.parts and is_by_size:
        evidence, remedies = [Evidence.HELD_BY_CYCLE], [Remedy.NO_CYCLE]
    elif not is_by_size:
        evidence, remedies = [Evidence.HELD_BY_GRAPH], [Remedy.DETACH]
    else:
        evidence = [Evidence.HELD_IN_PARTS if holder.parts else Evidence.HELD_BY]
        remedies = [Remedy.REDUCE_AT_ONCE if is_freed else Remedy.BOUND_CONTAINER]
    if is_by_size and holder.keeps_graphs:
        evidence, remedies = [*evidence, Evidence.GRAPHS_TOO], [*remedies, Remedy.DETACH]
    if is_by_size and not on_host:
        remedies.append(Remedy.MOVE_TO_HOST)
    if holder.phase:
        evidence.append(Evidence.GROWS_IN)
    return Cause(evidence, remedies, figures | {"grows_in": holder.phase}, holder.owner)


def kept_between_steps(kept: Kept, first_step: int, ran_out: bool = False) -> Cause:
    rise, is_freed = kept.rise, kept.freed_at_epochs_end is not None
    figures: dict[str, float | str] = {"step_mib": rise.step_bytes / MIB, "grown_bytes": rise.grown_bytes}
    figures |= {"side": "host" if kept.on_host else "device", "limit_bytes": kept.limit_bytes}
    if is_freed:
        evidence = [Evidence.FREED_EACH_EPOCH if kept.freed_at_epochs_end else Evidence.FREED_AT_TIMES]
    elif ran_out:
        evidence = [Evidence.HAD_GROWN]
    else:
        evidence = [Evidence.HOST_LEAK if kept.on_host else Evidence.DEVICE_LEAK]
        figures["steps_left"] = kept.steps_left
        if kept.beside:
            evidence, figures["host_step_bytes"] = [*evidence, Evidence.RANKS_SHARE_IT], kept.shared_step_bytes
    if not is_freed and rise.from_step - first_step > max(20, (rise.to_step - first_step) / 5):
        evidence, figures["from_step"] = [*evidence, Evidence.BEGAN_LATE], rise.from_step
    return held_by(kept.holder, kept.on_host, is_freed).after(evidence, figures)


def kept_by_workers(growth: WorkersGrowth) -> Cause:
    rise, copied = growth.rise, growth.copied
    figures = {"workers": growth.workers, "workers_bytes": growth.level_bytes, "grown_bytes": rise.grown_bytes}
    figures |= {"step_mib": rise.step_bytes / MIB, "from_step": rise.from_step, "to_step": rise.to_step}
    evidence = [Evidence.WORKERS_GROW, *([Evidence.ENDS_WITH_WORKERS] if growth.ends_with_epochs else [])]
    if copied is None:
        return Cause(
            [*evidence, Evidence.COPIED_OR_KEPT], [Remedy.ONE_ARRAY_OR_KEEP_LESS, Remedy.NO_MORE_WORKERS], figures
        )
    container: Quoted = {"owner": copied.owner, "items": copied.items, "container_bytes": copied.size_bytes}
    remedies = [Remedy.ONE_ARRAY, Remedy.NO_MORE_WORKERS]
    return Cause([*evidence, Evidence.COPY_ON_WRITE], remedies, {**figures, **container}, copied.owner)


def gathers_logits(setting: Callable[[str], Setting]) -> bool:
    return bool(setting("compute_metrics")) and not setting(PREPROCESS) and not setting("batch_eval_metrics")


def kept_in_evaluation(rows: Rows, rank: int, on_host: bool, setting: Callable[[str], Setting]) -> Cause | None:
    holders = rows.facts(HolderFacts).get(rank, HolderFacts()).in_evaluation
    # transformers' own container needs no second sighting: it is there to gather every batch.
    gathered = [each for each in holders if each.owner.startswith("EvalLoopContainer.") and each.explains(on_host)]
    if gathered and gathers_logits(setting):
        return LOGITS
    # Within one batch a list of layers' outputs grows too, but not from look to look.
    holder = culprit([each for each in holders if each.times > 1], on_host)
    return held_by(holder, on_host, is_freed=True).after([Evidence.GROWS_BY_BATCH], {}) if holder else None
