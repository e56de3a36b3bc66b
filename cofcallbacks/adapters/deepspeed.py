"""What every adapter needs to know about DeepSpeed's engine, which is never imported here."""

import sys
from typing import Protocol, TypeGuard

ENGINE_MODULE = "deepspeed.runtime.engine"


class Engine(Protocol):
    def is_gradient_accumulation_boundary(self) -> bool: ...
    def zero_optimization_stage(self) -> int: ...


def is_engine(model: object) -> TypeGuard[Engine]:
    return isinstance(model, getattr(sys.modules.get(ENGINE_MODULE), "DeepSpeedEngine", ()))


def will_update(engine: Engine) -> bool:
    """Before `engine.step()`, which is called for every micro-batch, unless the caller does the accumulating."""
    accumulates = getattr(engine, "managed_gradient_accumulation", lambda: True)()
    return not accumulates or bool(engine.is_gradient_accumulation_boundary())


def engine_settings(model: object) -> dict[str, int]:
    return {"zero_stage": int(model.zero_optimization_stage())} if is_engine(model) else {}
