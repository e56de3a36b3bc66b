"""torch.profiler's traces as tables, for our own window and for other people's files."""
