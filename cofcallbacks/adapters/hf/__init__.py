"""transformers' Trainer, and those built on it."""
