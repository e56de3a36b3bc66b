"""Summaries, findings and queries, computed from a record's rows."""
