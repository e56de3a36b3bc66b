"""One cause is one finding: its symptoms fold into it, and the worst cause comes first."""

from cofcallbacks.analysis.findings.case import Case, Finding

GAIN_LEAST, _MUCH = 1.05, 1.25
# They say more of a line or an owner than that it is slow.
_TELLING = ("memory_leak", "slowdown", "straggler", "stall")


def speedup(total_s: float, lost_s: float) -> float:
    return round(total_s / max(total_s - lost_s, total_s / 1000), 2)


def whole_s(case: Case, finding: Finding) -> float:
    """The time that `speedup` is of. What is lost at start-up may lie before the trainer, among the imports."""
    before_s = (finding.lost_s or 0.0) - (case.trained_s - case.running_s) if finding.kind == "startup" else 0.0
    return min(case.wall_s, case.trained_s + max(0.0, before_s))


def _badness(case: Case, finding: Finding) -> float:
    if finding.lost_s is None:
        return finding.as_bad_as
    return speedup(whole_s(case, finding) if finding.kind == "startup" else case.running_s, finding.lost_s)


def _marks(finding: Finding) -> set[tuple[str, int] | str | None]:
    """Two findings that share one of these have the same cause."""
    lines = [(place["file"], place["line"]) for place in finding.where[:1]]
    return {*lines, finding.owner, finding.change and finding.change.setting} - {None}


def _explains(cause: Finding, symptom: Finding) -> bool:
    if cause.kind in _TELLING and symptom.kind in ("hot_spot", "other") and _marks(cause) & _marks(symptom):
        return cause.lost_s is None or cause.lost_s >= (symptom.lost_s or 0.0) / 2
    if cause.kind == "contention" and symptom.owner:
        return False
    return symptom.kind in cause.explains or f"{symptom.kind}.{symptom.figures.get('phase')}" in cause.explains


def _with_contention_first(ranked: list[tuple[float, Finding]]) -> list[tuple[float, Finding]]:
    """Before its symptoms. A slowdown that it caused would otherwise take the finding of a costly line with it."""
    crowded = [
        (max([badness, *(worse for worse, other in ranked if _explains(finding, other))]), finding)
        for badness, finding in ranked
        if finding.kind == "contention"
    ]
    return crowded + [pair for pair in ranked if pair[1].kind != "contention"]


def fold(case: Case, found: list[Finding]) -> list[Finding]:
    ranked = [(_badness(case, finding), finding) for finding in found]
    ranked = [(badness, finding) for badness, finding in ranked if finding.lost_s is None or badness >= GAIN_LEAST]
    kept: list[tuple[float, Finding]] = []
    for badness, finding in sorted(_with_contention_first(ranked), key=lambda pair: pair[0], reverse=True):
        if any(_explains(other, finding) for _, other in kept):
            continue
        # A cause stands where its worst symptom would have.
        badness = max([badness, *(worse for worse, other in kept if _explains(finding, other))])
        kept = [pair for pair in kept if not _explains(finding, pair[1])]
        if not any(_marks(finding) & _marks(other) for _, other in kept):
            kept.append((badness, finding))
    # Much that the script itself can mend stands before its neighbours, whom it may have no say over.
    named = [badness for badness, each in kept if badness >= _MUCH and (each.where or each.owner or each.change)]
    kept = [(min([badness, *named]) - 0.001 if each.kind == "contention" else badness, each) for badness, each in kept]
    return [finding for _, finding in sorted(kept, key=lambda pair: pair[0], reverse=True)]
