"""Settings that are known to cost, where the record shows that they do."""

from cofcallbacks.analysis.findings.case import Rule

RULES: tuple[Rule, ...] = ()
