"""The tools that print and write, which share the rank. None of them loads torch."""

from cofcallbacks.by_hand.csv_rows import CofCsv
from cofcallbacks.by_hand.logger import CofLogger
from cofcallbacks.by_hand.rank import Rank
from cofcallbacks.by_hand.tensorboard_rows import CofTb


class Writers:
    def __init__(self) -> None:
        rank = Rank()
        self.logger, self.csv, self.tb = CofLogger(rank), CofCsv(rank), CofTb(rank)
        self._csv_owners: dict[str, str] = {}

    def claim_csv(self, name: str, tool: str) -> str:
        """The name, or one like it where another tool has it: timer rows and memory rows never share a file."""
        return name if self._csv_owners.setdefault(name, tool) == tool else f"{name}_{tool}"


OF_THE_PROCESS = Writers()
coflogger, cofcsv, coftb = OF_THE_PROCESS.logger, OF_THE_PROCESS.csv, OF_THE_PROCESS.tb
