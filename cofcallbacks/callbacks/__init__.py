"""Trainer hooks, turned into marks on the time line."""
