"""Clocks, allocators and sensors."""
