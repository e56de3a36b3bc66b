"""Text in a CSV file that a spreadsheet will not run as a formula."""

import re
from typing import Any

FORMULA_PATTERN = r"^ *[=+\-@\t\r]"
NUMBER_PATTERN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"


def defuse(cell: Any) -> Any:
    if isinstance(cell, str) and re.match(FORMULA_PATTERN, cell) and not re.fullmatch(NUMBER_PATTERN, cell):
        return f"'{cell}"
    return cell
