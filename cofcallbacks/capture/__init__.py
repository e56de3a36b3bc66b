"""Recording a command that was not edited."""
