"""The record's paths, writer and readers."""
