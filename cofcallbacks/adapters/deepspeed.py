"""What every adapter needs to know about DeepSpeed's engine, which is never imported here."""

import sys
from typing import Any

ENGINE_MODULE = "deepspeed.runtime.engine"


def is_engine(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get(ENGINE_MODULE), "DeepSpeedEngine", ()))


def will_update(engine: Any) -> bool:
    """Before `engine.step()`, which is called for every micro-batch."""
    return bool(engine.is_gradient_accumulation_boundary())
