"""The tools placed by hand."""
