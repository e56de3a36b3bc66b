"""Where a job without an ending stands, as labelled text."""

from cofcallbacks.analysis.summary_types import Progress, RankNow, Summary
from cofcallbacks.analysis.wording import duration, number, span

_RANKS_MOST = 4


def steps_of(progress: Progress) -> str:
    return f"{progress['step']:,}" + (f" of {total:,}" if (total := progress["total_steps"]) else "")


def time_left(eta_s: float | None) -> str:
    return "" if eta_s is None else f"{span(eta_s)} left"


def loss_of(progress: Progress) -> str:
    return "" if (loss := progress["loss"]) is None else loss if isinstance(loss, str) else number(loss)


def _progress(progress: Progress) -> str:
    loss = loss_of(progress)
    return ", ".join(
        filter(None, [f"step {steps_of(progress)}", time_left(progress["eta_s"]), loss and f"loss {loss}"])
    )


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
