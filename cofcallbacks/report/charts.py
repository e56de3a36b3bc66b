"""Charts, as the JSON that plotly.js draws."""

import html
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from cofcallbacks.schema import GIB

Chart = dict[str, Any]

_COLOURS = {
    "startup": "#a8b3c2",
    "data": "#f2a63b",
    "h2d": "#f5d06f",
    "forward": "#4c8df6",
    "backward": "#2451a6",
    "forward_backward": "#386fce",
    "optimizer": "#2fb39a",
    "validation": "#a06cd5",
    "test": "#c39be8",
    "predict": "#e58fc2",
    "checkpoint": "#e2685f",
    "generation": "#7cb342",
    "reward": "#b5317f",
    "other": "#cfd6df",
}
# For the user's phases. Beyond these, hues are spread by the golden angle.
_SPARE_COLOURS = ("#8d5a3b", "#22c3e6", "#14663f", "#c9c22a", "#5b2d90", "#ffb3a0", "#55606e", "#8f1d21")
_INK, _ALERT = "#27303f", "#d1453b"


def phase_colours(phases: Iterable[str]) -> dict[str, str]:
    """A colour of its own for each."""
    by_hue = (f"hsl({turn * 137.5 % 360:.0f}, 55%, {(35, 50, 68)[turn % 3]}%)" for turn in itertools.count())
    spare = itertools.chain(_SPARE_COLOURS, by_hue)
    return {phase: _COLOURS.get(phase) or next(spare) for phase in phases}


def _label(text: str) -> str:
    """plotly reads a little HTML in its labels, and knows no entity for a quote."""
    return html.escape(text, quote=False)


def _numbers(values: Iterable[float], scale: float = 1.0) -> list[float | None]:
    return [None if math.isnan(value) else float(f"{value * scale:.9g}") for value in values]


def _chart(data: list[dict[str, Any]], x_title: str, y_title: str, height: int = 320, **layout: Any) -> Chart:
    axis = {"gridcolor": "#edf0f4", "zeroline": False, "automargin": True}
    return {
        "data": data,
        "layout": {
            "height": height,
            "margin": {"l": 56, "r": 12, "t": 8, "b": 44},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": _INK},
            "legend": {"orientation": "h", "y": 1.0, "yanchor": "bottom", "traceorder": "normal"},
            "xaxis": {**axis, "title": {"text": x_title}},
            "yaxis": {**axis, "title": {"text": y_title}, "rangemode": "tozero"},
            "hovermode": "x unified",
            **layout,
        },
    }


def _phase_traces(table: pd.DataFrame, colours: Mapping[str, str], **style: Any) -> list[dict[str, Any]]:
    phases = [phase for phase in colours if phase != "step" and f"{phase}_s" in table]
    return [
        {"name": _label(phase), "x": table.index.tolist(), "y": _numbers(table[f"{phase}_s"], 1000), **style}
        | ({"marker": {"color": colours[phase]}} if style["type"] == "bar" else {"fillcolor": colours[phase]})
        for phase in phases
    ]


def phases_over_steps(table: pd.DataFrame, colours: Mapping[str, str]) -> Chart:
    slowest = {"x": table["slowest_step"].tolist(), "y": _numbers(table["step_s"], 1000), "name": "slowest step"}
    slowest |= {"mode": "lines", "line": {"color": _INK, "width": 0.7}}  # type: ignore[dict-item]
    phases = _phase_traces(table, colours, type="scatter", mode="none", stackgroup="step")
    return _chart([*phases, slowest], "step", "ms")


def phases_by_rank(table: pd.DataFrame, colours: Mapping[str, str]) -> Chart:
    chart = _chart(_phase_traces(table, colours, type="bar"), "rank", "ms a step", barmode="stack")
    chart["layout"]["xaxis"]["dtick"] = max(1, len(table) // 16)
    return chart


def memory(table: pd.DataFrame, on_device: bool) -> Chart:
    lines = {
        "ma_bytes": ("MA, between steps", _COLOURS["forward"]),
        "mm_bytes": ("MM, most so far", _ALERT),
        "mr_bytes": ("MR, reserved" if on_device else "MR, resident", _COLOURS["startup"]),
        **({"rss_bytes": ("host, resident", _COLOURS["optimizer"])} if on_device else {}),
    }
    shared = {"x": table.index.tolist(), "mode": "lines", "connectgaps": True}
    traces = [
        {**shared, "y": _numbers(table[column], 1 / GIB), "name": name, "line": {"color": colour}}
        for column, (name, colour) in lines.items()
    ]
    return _chart(traces, "step", "GiB")


def power(watts_by_device: Mapping[str, "pd.Series[float]"]) -> Chart:
    traces = [
        {"x": watts.index.tolist(), "y": _numbers(watts), "name": _label(device), "mode": "lines"}
        for device, watts in watts_by_device.items()
    ]
    return _chart(traces, "seconds", "W", showlegend=True)


def pareto(points: list[tuple[str, float, float, bool]], x_title: str, y_title: str) -> Chart:
    """Each point is a label, its cost, its speed, and whether it is on the front."""
    traces = []
    for on_front, name, colour in ((False, "beaten by another", _COLOURS["startup"]), (True, "Pareto front", _ALERT)):
        chosen = [point for point in points if point[3] == on_front]
        labels, costs, speeds = ([point[index] for point in chosen] for index in range(3))
        trace = {"x": costs, "y": speeds, "text": [_label(str(label)) for label in labels]}
        style = {"mode": "markers+text" if len(points) <= 12 else "markers", "textposition": "top center"}
        traces.append({**trace, **style, "name": name, "cliponaxis": False, "marker": {"size": 11, "color": colour}})
    chart = _chart(traces, x_title, y_title, height=420, hovermode="closest")
    chart["layout"]["margin"] |= {"t": 40}
    least, most = min(point[1] for point in points), max(point[1] for point in points)
    room = 0.15 * (most - least or most)  # For the labels, which plotly's own range ignores.
    chart["layout"]["xaxis"]["range"] = [least - room, most + room]
    return chart
