"""See where a PyTorch run's time, memory and energy go.

Names load on first use, so importing the package loads neither torch nor a trainer.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from cofcallbacks.schema import VERSION

if TYPE_CHECKING:
    from cofcallbacks.analysis.run import load_run as load_run
    from cofcallbacks.by_hand.memory import cofmem as cofmem
    from cofcallbacks.by_hand.nsys import cofnsys as cofnsys
    from cofcallbacks.by_hand.timers import coftimer as coftimer
    from cofcallbacks.by_hand.writers import cofcsv as cofcsv
    from cofcallbacks.by_hand.writers import coflogger as coflogger
    from cofcallbacks.by_hand.writers import coftb as coftb
    from cofcallbacks.callbacks.any_loop import cofrecord as cofrecord
    from cofcallbacks.callbacks.phase import cofphase as cofphase
    from cofcallbacks.callbacks.public import CofComm as CofComm
    from cofcallbacks.callbacks.public import CofEnergy as CofEnergy
    from cofcallbacks.callbacks.public import CofMem as CofMem
    from cofcallbacks.callbacks.public import CofProfiler as CofProfiler
    from cofcallbacks.callbacks.public import CofStacks as CofStacks
    from cofcallbacks.callbacks.public import CofTimer as CofTimer
    from cofcallbacks.energy_windows.log import Measurement as Measurement
    from cofcallbacks.energy_windows.monitor import EnergyMonitor as EnergyMonitor
    from cofcallbacks.energy_windows.replay import ReplayEnergyMonitor as ReplayEnergyMonitor
    from cofcallbacks.env_report.after_error import configure_excepthook as configure_excepthook
    from cofcallbacks.env_report.after_error import disable_env_report as disable_env_report
    from cofcallbacks.env_report.after_error import enable_env_report as enable_env_report
    from cofcallbacks.env_report.report import print_env as print_env

__version__ = VERSION

# A sweep must learn which code a run uses, also where a wrapper or `python -I` kept its start-up hook out.
if os.environ.get("COF_OPENED") and "cof_opened" not in sys.modules:
    importlib.import_module(f"{__name__}.capture.startup.cof_opened").start(os.environ["COF_OPENED"], is_late=True)

_NAMES_BY_MODULE = {
    "analysis.run": ["load_run"],
    "callbacks.any_loop": ["cofrecord"],
    "callbacks.phase": ["cofphase"],
    "callbacks.public": ["CofComm", "CofEnergy", "CofMem", "CofProfiler", "CofStacks", "CofTimer"],
    "energy_windows.log": ["Measurement"],
    "energy_windows.monitor": ["EnergyMonitor"],
    "energy_windows.replay": ["ReplayEnergyMonitor"],
    "env_report.after_error": ["configure_excepthook", "disable_env_report", "enable_env_report"],
    "env_report.report": ["print_env"],
    "by_hand.memory": ["cofmem"],
    "by_hand.nsys": ["cofnsys"],
    "by_hand.timers": ["coftimer"],
    "by_hand.writers": ["cofcsv", "coflogger", "coftb"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    if hasattr(value, "adopt_loaded_bases"):
        # Never cached: each look-up, such as LightningCLI's of a class_path, must see the frameworks loaded by then.
        value.adopt_loaded_bases()
    else:
        globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
