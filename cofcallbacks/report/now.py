"""Where a job without an ending stands, as labelled text."""

from cofcallbacks.analysis.summary_types import Progress, RankNow, Summary
from cofcallbacks.analysis.wording import duration, number

_RANKS_MOST = 4


def _progress(progress: Progress) -> str:
    total, eta_s, loss = progress["total_steps"], progress["eta_s"], progress["loss"]
    parts = [f"step {progress['step']:,}" + (f" of {total:,}" if total else "")]
    parts += [] if eta_s is None else [f"{duration(eta_s)} left"]
    return ", ".join(parts + ([] if loss is None else [f"loss {loss if isinstance(loss, str) else number(loss)}"]))


def _rank(now: RankNow) -> str:
    place = f"step {now['step']} ({now['phase']})"
    if now["state"] in ("dead", "ended") or now["since_s"] is None:
        text = f"{now['state']}, last in {place}"
    else:
        text = f"{now['state']}, in {place} for {duration(now['since_s'])}"
    return text if now["pid"] is None else f"{text}; pid {now['pid']} on {now['host']}"


def now_facts(summary: Summary) -> list[tuple[str, str]]:
    if not summary["live"]:
        return []
    progress, ranks = summary["progress"], summary["now"]
    facts = [("progress", _progress(progress))] if progress else []
    facts += [(f"rank {now['rank']}", _rank(now)) for now in ranks[:_RANKS_MOST]]
    return facts + ([("", f"and {len(ranks) - _RANKS_MOST:,} more")] if len(ranks) > _RANKS_MOST else [])
