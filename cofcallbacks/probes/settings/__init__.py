"""The settings that bear on speed, and what they cost."""
