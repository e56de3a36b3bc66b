"""Dense bf16 peaks (fp16 where a card has no bf16), the denominator of MFU."""

import re
from typing import NamedTuple

_ML_ENGINEERING = "stas00/ml-engineering, compute/accelerator, after NVIDIA's datasheet"
_COMPOSER = "Composer's speed_monitor.py, after NVIDIA's datasheet"
_LIGHTNING = "Lightning's throughput.py, after NVIDIA's datasheet"
_HALF_OF_SPARSE = "half of the sparse 1671 TFLOPS in NVIDIA's datasheet, as in Lightning pull request 21743"


class Peak(NamedTuple):
    words: str
    tflops: float
    source: str


# A card matches where its name holds all of the words. The first match wins.
PEAKS = (
    Peak("H100 NVL", 835.5, _HALF_OF_SPARSE),
    Peak("H200 NVL", 835.5, _HALF_OF_SPARSE),
    Peak("H100 PCIE", 756, _ML_ENGINEERING),
    Peak("H100 HBM3", 989, _ML_ENGINEERING),
    Peak("H100 SXM", 989, _ML_ENGINEERING),
    Peak("H200", 989, _ML_ENGINEERING),
    Peak("GH200", 989, _ML_ENGINEERING),
    Peak("B200", 2250, _ML_ENGINEERING),
    Peak("GB200", 2500, _ML_ENGINEERING),
    Peak("A100", 312, _ML_ENGINEERING),
    Peak("A10", 125, _COMPOSER),
    Peak("L40S", 362, _ML_ENGINEERING),
    Peak("L40", 181, _LIGHTNING),
    Peak("L4", 121, _LIGHTNING),
    Peak("T4", 65, _COMPOSER),
    Peak("V100S", 130, _COMPOSER),
    Peak("V100 PCIE", 112, _COMPOSER),
    Peak("V100 SXM", 125, _COMPOSER),
    Peak("RTX 4090", 165.2, "NVIDIA's Ada whitepaper, with FP32 accumulation, as public tables quote it"),
)

# Slices, virtual GPUs (A10-4Q, A100-20C) and cut-down cards carry the name of a board whose peak they lack.
_PART_OF_A_BOARD = re.compile(r"MIG|GRID|LAPTOP|MOBILE|D|\d+[ABCQ]")


def peak_of(device_name: str) -> Peak | None:
    words = {re.sub(r"^SXM\d$", "SXM", word) for word in re.split(r"[\s-]+", device_name.upper())}
    if any(_PART_OF_A_BOARD.fullmatch(word) for word in words):
        return None
    return next((peak for peak in PEAKS if words.issuperset(peak.words.split())), None)
