"""Words the sentences that a rule chose, for one run's framework and settings."""

import re
from collections.abc import Iterable, Mapping

from cofcallbacks.analysis.advice.frameworks import framework_of
from cofcallbacks.analysis.advice.sentences import Sentence
from cofcallbacks.analysis.wording import duration, size
from cofcallbacks.schema.status import Setting

# What a rule's sentences quote, by name.
Quoted = Mapping[str, float | str | None]

_PLACE = re.compile(r"\{(\w+)(?::([^}]*))?\}")


def _figure(name: str, value: float | str | None, style: str) -> str:
    if style == "capital":
        return str(value).capitalize()
    if not style and isinstance(value, int | float) and name.endswith(("_s", "_bytes")):
        return duration(value) if name.endswith("_s") else size(value)
    return format(value, style)


class Voice:
    def __init__(self, framework: str | None, settings: Mapping[str, Setting]) -> None:
        self._framework = framework_of(framework, settings.get("zero_stage"))
        self._recorded = settings

    def setting(self, name: str) -> Setting:
        """The recorded value of one of our settings, whatever the framework calls it."""
        theirs = self._framework.settings.get(name)
        return self._recorded.get(theirs) if theirs else None

    def say(self, sentences: Iterable[Sentence], figures: Quoted | None = None) -> str:
        return " ".join(
            self._filled(self._framework.sentences.get(each, each.value), figures or {}) for each in sentences
        )

    def _filled(self, text: str, figures: Quoted) -> str:
        def fill(place: re.Match[str]) -> str:
            name, style = place[1], place[2] or ""
            if name in figures:
                return _figure(name, figures[name], style)
            if name in self._framework.terms:
                return self._filled(self._framework.terms[name], figures)
            theirs, value = f"`{self._framework.settings[name]}`", self.setting(name)
            now = "" if value is None else f" (now {value})"
            return {"": theirs + now, "name": theirs, "now": now}[style]

        return _PLACE.sub(fill, text)
