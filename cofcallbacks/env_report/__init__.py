"""The environment report, on request and after an uncaught error."""
