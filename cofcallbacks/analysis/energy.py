"""The summary's energy figures."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from cofcallbacks.analysis.figures import Figures
from cofcallbacks.analysis.gaps import INCOMPLETE, Gaps
from cofcallbacks.analysis.phases import in_order
from cofcallbacks.analysis.rows import Rows
from cofcallbacks.analysis.summary_types import EnergyDevice
from cofcallbacks.analysis.timing import NO_STEADY_STEPS, NO_STEPS, total
from cofcallbacks.schema.facts import EnergyFacts
from cofcallbacks.store.reader import Segment

_SHARES = ("j_per_sample", "j_per_token", "j_per_step_estimate", "energy_j_estimate")
_KEYS = ("energy_j", "power_w", *_SHARES, "co2_g")
# A GPU's counter moves about ten times a second, so a shorter time would be off by more than a tenth.
_SHORTEST_S = 1.0
_DISAGREEMENT = 0.2
_J_PER_KWH = 3.6e6


def _between_j(windows: pd.DataFrame, starts_s: ArrayLike, durations_s: ArrayLike) -> NDArray[np.float64]:
    """The energy in each interval, taking the power as even within a window."""
    window_starts_s = windows["start_s"].to_numpy(float)
    after_j = windows["energy_j"].to_numpy(float).cumsum()
    edges_s = np.column_stack([window_starts_s, window_starts_s + windows["duration_s"].to_numpy(float)]).ravel()
    totals_j = np.column_stack([after_j - windows["energy_j"].to_numpy(float), after_j]).ravel()
    starts_s = np.asarray(starts_s, float)
    ends_s = starts_s + np.asarray(durations_s, float)
    return np.asarray(np.interp(ends_s, edges_s, totals_j) - np.interp(starts_s, edges_s, totals_j))


def _describe(device: str, windows: pd.DataFrame, segment: Segment) -> EnergyDevice:
    status = segment.statuses.get(windows["rank"].iloc[0])
    launchers_s = (launcher.duration_s or 0.0 for launcher in segment.launchers if not segment.ranks)
    elapsed_s = status.elapsed_s if status else min(launchers_s, default=0.0)
    covered_s = float(windows["duration_s"].sum())
    # A running rank's last window is still open.
    slack_s = 2.0 if status and status.status == "unfinished" else 0.25
    described: EnergyDevice = {
        "device": device,
        "kind": windows["kind"].iloc[0],
        "method": windows["method"].iloc[0],
        "shared": bool(windows["shared"].iloc[0]),
        "energy_j": float(windows["energy_j"].sum()),
        "covered_s": covered_s,
        "whole": covered_s >= 0.98 * elapsed_s - slack_s,
    }
    if described["method"] == "counter" and windows["power_integral_j"].notna().all():
        integral_j = float(windows["power_integral_j"].sum())
        described["power_integral_j"] = integral_j
        described["sensors_disagree"] = abs(integral_j - described["energy_j"]) > _DISAGREEMENT * integral_j
    return described


def _per_count_j(rows: Rows, count: str, steady_j: float, by_device: list[pd.DataFrame]) -> float | None:
    if counted := total(rows, rows.steady_sums, count):
        return steady_j / counted
    # A step's energy is that of all ranks, so a step that one of them could not count is left out whole.
    steady = rows.steady[["rank", "step", "start_s", "host_step_s", count]]
    steady = steady[~steady["step"].isin(steady.loc[steady[count].isna(), "step"])]
    counted = total(rows, steady, count)
    return sum(_in_steps_j(windows, steady) for windows in by_device) / counted if counted else None


def _in_steps_j(windows: pd.DataFrame, steps: pd.DataFrame) -> float:
    """In the steps of the rank that read the device, since hosts' clocks differ."""
    own = steps.loc[steps["rank"] == windows["rank"].iloc[0], ["start_s", "host_step_s"]]
    return float(np.nansum(_between_j(windows, own["start_s"], own["host_step_s"])))


def _add_shares(rows: Rows, figures: Figures, by_device: list[pd.DataFrame]) -> None:
    by_phase_j = pd.Series(dtype=float)
    for windows in by_device:
        steps, spans = (table[table["rank"] == windows["rank"].iloc[0]] for table in (rows.sums, rows.phase_spans))
        spans_j = pd.Series(_between_j(windows, spans["start_s"], spans["host_duration_s"]), index=spans["name"])
        outside_j = spans_j.groupby(level=0).sum()
        in_steps_s = steps[[f"{phase}_s" for phase in rows.phases_in(rows.sums)]].sum().rename(lambda name: name[:-2])
        in_steps_j = in_steps_s / max(in_steps_s.sum(), 1e-12) * max(0.0, windows["energy_j"].sum() - outside_j.sum())
        by_phase_j = by_phase_j.add(outside_j, fill_value=0).add(in_steps_j, fill_value=0)
    figures.values["energy_j_estimate"] = {phase: float(by_phase_j[phase]) for phase in in_order(by_phase_j.index)}
    steady = rows.steady_sums
    if steady.empty or steady.groupby("rank")["host_step_s"].sum().max() < _SHORTEST_S:
        reason = NO_STEADY_STEPS if steady.empty else "the steady steps took under a second, too short for the sensors"
        figures.lack(NO_STEPS if rows.steps.empty else reason, "j_per_sample", "j_per_token", "j_per_step_estimate")
        return
    steady_j = sum(_in_steps_j(windows, rows.of_steps.stretches) for windows in by_device)
    figures.values["j_per_step_estimate"] = steady_j / rows.of_steps.with_a_row["steady"]
    for count in ("sample", "token"):
        each_j = _per_count_j(rows, f"{count}s", steady_j, by_device) if figures[f"{count}s_per_s"] else None
        figures.put(f"j_per_{count}", each_j, figures.unmeasured.get(f"{count}s_per_s", f"no {count} was counted"))


def _said(rows: Rows) -> tuple[set[str], dict[str, str]]:
    """The devices that the total must cover, and the reasons for what lacks: the ranks', or else the launcher's."""
    segment = rows.segment
    if segment.ranks or not (launcher := segment.launcher):
        wanted = {name for facts in rows.facts(EnergyFacts).values() for name in facts.devices}
        return wanted, {
            key: why for status in reversed(segment.statuses.values()) for key, why in status.unmeasured.items()
        }
    if "energy" not in launcher.providers:
        return set(), {"energy": "energy was not among the providers"}
    if len(segment.launchers) > 1:
        return set(), {"energy": "several launchers ran the command, and only the first one's host was read"}
    return set(launcher.energy_devices), launcher.unmeasured


def add_energy(rows: Rows, gaps: Gaps, figures: Figures) -> None:
    by_device = {str(device): windows for device, windows in rows.energy.groupby("device")}
    described = [_describe(device, w, rows.segment) for device, w in by_device.items()]
    devices = [device for device in described if device["kind"] != "dram"]
    dram = [device for device in described if device["kind"] == "dram"]
    figures.values["energy_devices"] = devices
    dram_j = sum(device["energy_j"] for device in dram) if dram and all(d["whole"] for d in dram) else None
    if rows.segment.missing_ranks or "energy" in gaps.tables:
        dram_j = None
    figures.put("dram_energy_j", dram_j, "no DRAM sensor was read throughout")

    wanted, reasons = _said(rows)
    partial = sorted(wanted - {device["device"] for device in described if device["whole"]})
    reason = reasons.get("energy")
    if not reason and not wanted:
        reason = rows.absent("CofEnergy")
    if not reason and (rows.segment.missing_ranks or "energy" in gaps.tables or figures["wall_s"] is None):
        reason = INCOMPLETE
    if not reason and figures["wall_s"] < _SHORTEST_S:
        reason = "the run took under a second, too short for the sensors"
    if not reason and partial:
        why = reasons.get(f"energy.{partial[0]}") or "its sensor was not read throughout"
        reason = f"{partial[0]} is measured only in part: {why}"
    if reason:
        figures.lack(reason, *_KEYS)
        return
    energy_j = sum(device["energy_j"] for device in devices)
    figures.values["energy_j"] = energy_j
    figures.values["power_w"] = sum(device["energy_j"] / device["covered_s"] for device in devices)
    if not rows.segment.ranks:
        figures.lack(NO_STEPS, *_SHARES)
        figures.lack(rows.absent("CofEnergy"), "co2_g")
        return
    if gaps.in_time:
        figures.lack(INCOMPLETE, *_SHARES)
    else:
        _add_shares(rows, figures, [by_device[device["device"]] for device in devices])
    intensity = next(iter(rows.facts(EnergyFacts).values())).carbon_g_per_kwh
    co2_g = None if intensity is None else energy_j / _J_PER_KWH * intensity
    figures.put("co2_g", co2_g, "pass CofEnergy(carbon_g_per_kwh=...)")
