"""Reads a Chrome trace from torch.profiler."""

import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from cofcallbacks.errors import InputError
from cofcallbacks.schema import GIB, MIB

# Parsing takes about six times the text's size in memory.
TRACE_BYTES_MOST = GIB
_REMEDY = "Export it again with torch.profiler's export_chrome_trace()."

Event = dict[str, Any]


class Trace:
    def __init__(self, document: dict[str, Any]) -> None:
        self.document = document
        self.base_us: float = document.get("baseTimeNanoseconds", 0) / 1000
        self.rank: int = document.get("distributedInfo", {}).get("rank", 0)
        self._by_category: dict[str, list[Event]] = {}
        for event in document["traceEvents"]:
            if event.get("ph") == "X":
                event["ts"], event["dur"] = float(event["ts"]), float(event["dur"])
                # Traces from before 2022 say `Kernel` and `Memcpy`.
                self._by_category.setdefault(event.get("cat", "").lower(), []).append(event)

    def events(self, *categories: str) -> list[Event]:
        return [event for category in categories for event in self._by_category.get(category, ())]

    def epoch_s(self, event: Event) -> float:
        return float(self.base_us + event["ts"]) / 1e6


def _read_text(path: Path) -> bytearray:
    too_large = InputError(f"{path} holds over 1 GiB of JSON, the limit for a trace. Profile fewer steps.")
    if path.stat().st_size > TRACE_BYTES_MOST:
        raise too_large
    text = bytearray()
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        while chunk := file.read(16 * MIB):
            text += chunk
            if len(text) > TRACE_BYTES_MOST:
                raise too_large
    return text


def read_trace(path: Path) -> Trace:
    try:
        document = json.loads(_read_text(path))
    except InputError:
        raise
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). It may be cut short: copy it again.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is cut short or is not JSON ({error}). {_REMEDY}") from None
    try:
        trace = Trace({"traceEvents": document} if isinstance(document, list) else document)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is JSON, but not a Chrome trace. {_REMEDY}") from None
    if not trace.events("cpu_op", "operator", "kernel", "user_annotation"):
        raise InputError(f"{path} holds no torch operator and no kernel. {_REMEDY}")
    return trace
