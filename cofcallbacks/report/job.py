"""A job that was restarted, as labelled text for the terminal and the page. One that never was shows nothing more."""

import time

from cofcallbacks.analysis.job_types import JobSegment, WholeJob
from cofcallbacks.analysis.summary_types import Summary
from cofcallbacks.analysis.wording import duration, number
from cofcallbacks.report.content import Listing, nearby, plural

LABEL = "whole job"
_SEGMENTS_MOST = 20


def _restarted(summary: Summary) -> WholeJob | None:
    job = summary["job"]
    return job if job and job["restarts"] != 0 else None


def brief(summary: Summary) -> list[tuple[str, str]]:
    if not (job := _restarted(summary)):
        return []
    steps, wall_s, down_s, redone, goodput = (
        job["steps"],
        job["wall_s"],
        job["down_s"],
        job["redone_steps"],
        job["goodput"],
    )
    parts = [
        " in ".join(filter(None, [plural(steps, "step") if steps else None, duration(wall_s) if wall_s else None])),
        job["restarts"] and plural(job["restarts"], "restart"),
        down_s is not None and f"{duration(down_s)} down",
        redone is not None and f"{plural(redone, 'step')} redone",
        goodput is not None and f"goodput {goodput:.0%}",
        job["energy_j"] is not None and f"{number(job['energy_j'])} J",
    ]
    text = ", ".join(part for part in parts if part)
    return [(LABEL, "; ".join(filter(None, [text, summary["unmeasured"].get("job.goodput")])))]


def shares(summary: Summary) -> list[tuple[str, float]]:
    if not ((job := _restarted(summary)) and job["time_s"] and (wall_s := job["wall_s"])):
        return []
    return [(part.replace("_", " "), time_s / wall_s) for part, time_s in job["time_s"].items() if time_s]


def time_table(summary: Summary) -> Listing | None:
    wall_s = (summary["job"] and summary["job"]["wall_s"]) or 0.0
    rows = [[part, duration(share * wall_s), f"{share:.1%}"] for part, share in shares(summary)]
    return Listing("Where the whole job's time went", ["part", "total", "share"], rows) if rows else None


def saving(summary: Summary) -> list[tuple[str, str]]:
    if not ((job := _restarted(summary)) and (said := job["saving"]) and said["checkpoint_s"] and said["every_steps"]):
        return []
    text = f"every {plural(said['every_steps'], 'step')}, {duration(said['checkpoint_s'])} each"
    if best := said["best_every_steps"]:
        text += f"; with {plural(said['failures'], 'failure')} so far, every {plural(best, 'step')} would lose least"
    return [("saving", text)]


def _cells(each: JobSegment, names_the_record: bool, is_last: bool) -> list[str]:
    return [
        f"{nearby(each['record'])}:{each['segment']}" if names_the_record else str(each["segment"]),
        time.strftime("%m-%d %H:%M", time.localtime(each["start_s"])) if each["start_s"] else "-",
        "-" if each["down_s"] is None else duration(each["down_s"]),
        duration(each["wall_s"]),
        f"{each['first_step']:,}-{each['last_step']:,}" if each["first_step"] else "-",
        "-" if each["redone_steps"] is None else f"{each['redone_steps']:,}",
        "killed" if each["status"] == "unfinished" and not is_last else each["status"],
    ]


def segments_table(summary: Summary) -> Listing | None:
    if not (job := _restarted(summary)) or len(segments := job["segments"]) < 2:
        return None
    names_the_record = len({each["record"] for each in segments}) > 1
    rows = [_cells(each, names_the_record, each is segments[-1]) for each in segments[-_SEGMENTS_MOST:]]
    title = "The job's segments" + (f", the last {len(rows)} of {len(segments):,}" if len(rows) < len(segments) else "")
    return Listing(title, ["segment", "started", "waited", "ran", "steps", "redone", "status"], rows)
