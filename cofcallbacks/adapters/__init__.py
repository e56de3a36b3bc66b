"""Each framework's events as marks on the time line. Nothing here measures."""
