"""Benchmarks and long trials: tests/benchmarks/run NAME. docs/cost.md has the results."""
