"""The energy of named windows in any code, with the log of Zeus and its replay."""
