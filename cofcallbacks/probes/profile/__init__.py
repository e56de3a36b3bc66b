"""torch.profiler over a few steps: those that CofProfiler names, and those that `cof profile` asks for."""
