"""Remembers which timers torch.compile has traced, since those miss intervals and must not show a number."""


class Traced:
    def __init__(self) -> None:
        self.names: set[str] = set()

        # A closure and no method, since dynamo passes such a function only constants.
        def note_traced(name: str) -> bool:
            self.names.add(name)
            return True

        # What torch.compiler.assume_constant_result does, without its import of dynamo, which takes seconds. Dynamo
        # then calls the function for real while it traces, and puts nothing in the graph.
        note_traced._dynamo_marked_constant = True  # type: ignore[attr-defined]
        self.note = note_traced
