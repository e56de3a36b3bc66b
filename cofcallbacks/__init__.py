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
    from cofcallbacks.callbacks.public import CofComm as CofComm
    from cofcallbacks.callbacks.public import CofEnergy as CofEnergy
    from cofcallbacks.callbacks.public import CofMem as CofMem
    from cofcallbacks.callbacks.public import CofProfiler as CofProfiler
    from cofcallbacks.callbacks.public import CofTimer as CofTimer
    from cofcallbacks.manual.csv_rows import cofcsv as cofcsv
    from cofcallbacks.manual.energy_log import Measurement as Measurement
    from cofcallbacks.manual.energy_monitor import EnergyMonitor as EnergyMonitor
    from cofcallbacks.manual.energy_replay import ReplayEnergyMonitor as ReplayEnergyMonitor
    from cofcallbacks.manual.env_report import configure_excepthook as configure_excepthook
    from cofcallbacks.manual.env_report import disable_env_report as disable_env_report
    from cofcallbacks.manual.env_report import enable_env_report as enable_env_report
    from cofcallbacks.manual.env_report import print_env as print_env
    from cofcallbacks.manual.logger import coflogger as coflogger
    from cofcallbacks.manual.memory import cofmem as cofmem
    from cofcallbacks.manual.nsys import cofnsys as cofnsys
    from cofcallbacks.manual.tensorboard_rows import coftb as coftb
    from cofcallbacks.manual.timers import coftimer as coftimer

__version__ = VERSION

# A sweep must learn which code a run uses, also where a wrapper or `python -I` kept its start-up hook out.
if os.environ.get("COF_OPENED") and "cof_opened" not in sys.modules:
    importlib.import_module(f"{__name__}.capture.startup.cof_opened").start(os.environ["COF_OPENED"], is_late=True)

_NAMES_BY_MODULE = {
    "analysis.run": ["load_run"],
    "callbacks.public": ["CofComm", "CofEnergy", "CofMem", "CofProfiler", "CofTimer"],
    "manual.csv_rows": ["cofcsv"],
    "manual.energy_log": ["Measurement"],
    "manual.energy_monitor": ["EnergyMonitor"],
    "manual.energy_replay": ["ReplayEnergyMonitor"],
    "manual.env_report": ["configure_excepthook", "disable_env_report", "enable_env_report", "print_env"],
    "manual.logger": ["coflogger"],
    "manual.memory": ["cofmem"],
    "manual.nsys": ["cofnsys"],
    "manual.tensorboard_rows": ["coftb"],
    "manual.timers": ["coftimer"],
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
