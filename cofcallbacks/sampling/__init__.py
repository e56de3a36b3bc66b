"""Python stacks: taken from outside by py-spy or glanced at from a thread, and read for the user's line."""
