"""The summary's figures of text that a model generated within its training steps."""

from cofcallbacks.analysis.figures import Figures
from cofcallbacks.analysis.gaps import INCOMPLETE, Gaps
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.steps import generates
from cofcallbacks.analysis.timing import NO_STEPS, sharing_ranks, total, why_no_steps
from cofcallbacks.schema import GENERATION

NO_GENERATION = "no step generated any token"
_COUNT, _RATE, _TIME = "generated_tokens", "generated_tokens_per_s", f"{GENERATION}_s"


def _rate_per_s(rows: Rows) -> float | None:
    if GENERATION not in rows.step_phases:
        return None
    steady = rows.steady_sums[["rank", _COUNT, _TIME]].dropna()
    by_rank = steady[steady[_TIME] > 0].groupby("rank").sum()
    return float((by_rank[_COUNT] / by_rank[_TIME]).sum() / sharing_ranks(rows)) if len(by_rank) else None


def add_generation(rows: Rows, gaps: Gaps, figures: Figures) -> None:
    steps = rows.sums.loc[generates(rows.sums), [_COUNT]]
    if steps.empty:
        unknown = INCOMPLETE if "steps" in gaps.tables else why_no_steps(rows, gaps)
        figures.lack(unknown if unknown and unknown != NO_STEPS else NO_GENERATION, _COUNT, _RATE)
    # Without the manifest, nothing says which ranks share a batch.
    elif not rows.segment.manifest or rows.sums["rank"].nunique() < rows.segment.ranks:
        figures.lack(INCOMPLETE, _COUNT, _RATE)
    else:
        generating, uncounted = (rows.of_steps.with_a_row[kind] for kind in ("generating", "generating uncounted"))
        reason = f"{uncounted:,} of the {generating:,} steps that generated went uncounted"
        reason += f": {why}" if (why := rows.unmeasured(_COUNT)) else ""
        if "steps" in gaps.tables:
            figures.lack(INCOMPLETE, _COUNT)
        else:
            figures.put(_COUNT, total(rows, steps, _COUNT), reason)
        no_rate = reason if uncounted else "no steady step has both generated tokens and a time in generation"
        figures.put(_RATE, _rate_per_s(rows), no_rate)
