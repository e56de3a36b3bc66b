"""Words the sentences that a rule chose, for one run's framework and settings."""

import re
from collections.abc import Iterable, Mapping

from cofcallbacks.analysis.advice.frameworks import LAUNCHED_TERMS, framework_of
from cofcallbacks.analysis.advice.sentences import Sentence
from cofcallbacks.analysis.wording import duration, size
from cofcallbacks.schema.status import Setting

# What a rule's sentences quote, by name.
Quoted = Mapping[str, float | str | None]

_PLACE = re.compile(r"\{(\w+)(?::([^}]*))?\}")


def _figure(name: str, value: float | str | None, style: str) -> str:
    if style == "capital":
        return str(value)[:1].upper() + str(value)[1:]
    if not style and isinstance(value, int | float) and name.endswith(("_s", "_bytes")):
        return duration(value) if name.endswith("_s") else size(value)
    return format(value, style)


class Voice:
    def __init__(self, framework: str | None, settings: Mapping[str, Setting], launched: bool = False) -> None:
        self._framework = framework_of(framework, settings.get("zero_stage"))
        if launched:
            self._framework = self._framework.but(terms=LAUNCHED_TERMS)
        self._recorded = settings

    def name(self, setting: str) -> str:
        """What the framework calls one of our settings."""
        return self._framework.settings.get(setting, setting)

    def setting(self, name: str) -> Setting:
        """The recorded value of one of our settings, whatever the framework calls it."""
        return self._recorded.get(self.name(name), self._recorded.get(name))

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
                return _figure(name, self._filled(self._framework.terms[name], figures), style)
            theirs, value = f"`{self.name(name)}`", self.setting(name)
            now = "" if value is None else f" (now {value})"
            return {"": theirs + now, "name": theirs, "now": now}[style]

        return _PLACE.sub(fill, text)
