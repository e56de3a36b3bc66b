"""What our own work has cost the training thread, and whether more of it can be afforded."""

from collections import defaultdict

MEMORY, SPLIT, LOGGING = "memory", "split", "logging"

# Of the wall time. They leave a tenth of the 1 % for counting batches, which cannot be done less often.
_SHARES = {MEMORY: 0.005, SPLIT: 0.001, LOGGING: 0.003}
# On top, so that a short run is measured in full.
_ADVANCE_S = {MEMORY: 0.5, SPLIT: 0.1, LOGGING: 0.5}


class Budget:
    """Each kind of work has its own account, so that a costly one does not starve the others."""

    def __init__(self) -> None:
        self._spent_s: dict[str, float] = defaultdict(float)
        self._last_s: dict[str, float] = defaultdict(float)

    def charge(self, account: str, cost_s: float) -> None:
        self._spent_s[account] += cost_s
        self._last_s[account] = cost_s

    def allows(self, account: str, elapsed_s: float, times: int = 1) -> bool:
        """Whether the work fits so many times more, at what it cost the last time."""
        wanted_s = self._spent_s[account] + times * self._last_s[account]
        return wanted_s <= _ADVANCE_S[account] + _SHARES[account] * elapsed_s
