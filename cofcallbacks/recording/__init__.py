"""The time line, the probes and the output to loggers."""
