"""The look at what holds the memory."""
