"""Remembers which timers torch.compile has traced, since those miss intervals and must not show a number."""

traced_timers: set[str] = set()


def note_traced(name: str) -> bool:
    traced_timers.add(name)
    return True


# What torch.compiler.assume_constant_result does, without its import of dynamo, which takes seconds. Dynamo then
# calls the function for real while it traces, and puts nothing in the graph. Call it through this module: older
# dynamo stores the result in the caller's globals, under the function's name.
note_traced._dynamo_marked_constant = True  # type: ignore[attr-defined]
