"""Others who take our CPUs or our GPU."""

from cofcallbacks.analysis.findings.case import Rule

RULES: tuple[Rule, ...] = ()
