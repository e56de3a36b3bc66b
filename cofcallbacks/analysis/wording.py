"""Quantities as people read them."""

from collections.abc import Mapping

from cofcallbacks.schema import GIB, KIB, MIB


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.2f} h"
    if seconds >= 1:
        return f"{seconds:.2f} s" if seconds < 100 else f"{seconds:.0f} s"
    return f"{seconds * 1000:.1f} ms" if seconds >= 0.01 else f"{seconds * 1000:.2f} ms"


def span(seconds: float) -> str:
    """A time as one reads it at a glance, in its two largest units."""
    minutes, rest_s = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        return f"{days} d {hours} h" if days else f"{hours} h {minutes} min"
    return f"{minutes} min {rest_s} s" if minutes else f"{rest_s} s"


def size(count_bytes: float) -> str:
    if count_bytes >= GIB:
        return f"{count_bytes / GIB:.2f} GiB"
    if count_bytes >= MIB:
        return f"{count_bytes / MIB:.1f} MiB"
    return f"{count_bytes / KIB:.1f} KiB" if count_bytes >= KIB else f"{count_bytes:.0f} B"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def some(texts: list[str], separator: str, most: int = 4) -> str:
    more = [f"and {len(texts) - most:,} more"] if len(texts) > most else []
    return separator.join([*texts[:most], *more])


def flat(facts: Mapping[str, object]) -> dict[str, object]:
    """An environment's groups as single entries, and its command as one text."""
    entries: dict[str, object] = {}
    for name, value in facts.items():
        entries |= value if isinstance(value, dict) else {name: " ".join(value) if isinstance(value, list) else value}
    return entries
