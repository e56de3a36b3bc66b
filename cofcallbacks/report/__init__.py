"""Drawing: the terminal's tables and the page."""
