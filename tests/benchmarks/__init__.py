"""Benchmarks and long trials. From the tests folder: python -m benchmarks.NAME. docs/cost.md has the results."""
