def providers() -> None:
    """Show which providers work on this machine."""
    from cofcallbacks.capture.providers import GIVES, missing_sampler, missing_sensor, missing_tool
    from cofcallbacks.report.terminal import console, print_facts

    def state(name: str) -> str:
        problem = (
            missing_sensor() if name == "energy" else missing_sampler() if name == "stacks" else missing_tool(name)
        )
        return f"unavailable: {problem}" if problem else f"works: {GIVES[name]}"

    print_facts(console(), [(name, state(name)) for name in GIVES])
