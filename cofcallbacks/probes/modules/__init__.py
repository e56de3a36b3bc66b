"""Time and saved bytes by module, in the profiler's window."""
