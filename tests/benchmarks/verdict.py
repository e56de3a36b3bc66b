"""Figures against their targets."""

import sys

from cofcallbacks.devices.environment import quick_environment


def hardware():
    import torch

    facts = quick_environment()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    packages = ", ".join(f"{name} {version}" for name, version in facts["packages"].items())
    return f"{facts['usable_cpus']} CPUs of {facts['host_processor_name']}, {gpu}; Python {facts['python']}, {packages}"


class Verdict:
    def __init__(self):
        self.missed = False

    def check(self, name, value, most):
        self.missed |= not value <= most
        print(f"{'met   ' if value <= most else 'MISSED'} {name}: {value:.3g} (at most {most:.3g})", flush=True)

    def exit(self):
        sys.exit(self.missed)
