"""CofTimer's part: dynamo's reason for each recompile."""

import math
import re
from collections.abc import Callable

from cofcallbacks.errors import give_up
from cofcallbacks.masking import known_secrets, mask_text
from cofcallbacks.probes import torch_private
from cofcallbacks.recording.probe import Probe
from cofcallbacks.schema.code import RecompileRow

_REASON_CHARS_MOST = 200
# Its number for the compiled form, and the source line that it quotes.
_CLUTTER = re.compile(r"^[\d/]+: |\s+#.*")
_VARIABLE, _TENSOR = re.compile(r"\b[LG]\['(\w+)'\]"), re.compile(r"^tensor '(.*)' ")
_TEXT = re.compile(r"""['"](.*['"]|.*)""")


def without_texts(reason: str) -> str:
    """A guard quotes the keys and the texts that it compares. They are the user's data."""
    reason = _VARIABLE.sub(r"\1", _CLUTTER.sub("", reason.strip().partition("\n")[0]))
    return _TEXT.sub("…", _TENSOR.sub(r"tensor \1 ", reason))


class RecompileProbe(Probe):
    name = "recompiles"
    wake_step: float = 0

    def __init__(self) -> None:
        self._known: dict[int, int] = {}
        self._stop_listening: Callable[[], None] | None = None

    def wake(self, step: int) -> None:
        self.wake_step = math.inf
        self._known = {id(code): len(reasons) for code, reasons in torch_private.guard_failures().items()}
        self._stop_listening = torch_private.on_compile(self._on_compile)

    def release(self) -> None:
        if self._stop_listening:
            self._stop_listening()
            self._stop_listening = None

    def _on_compile(self, *details: object) -> None:
        """Inside dynamo, which has just found that no compiled form fits. The newest form's reason comes first."""
        try:
            for code, reasons in torch_private.guard_failures().items():
                new, self._known[id(code)] = reasons[self._known.get(id(code), 0) :], len(reasons)
                if new:
                    reason = without_texts(str(new[0]))
                    file, reason = (mask_text(text, known_secrets()) for text in (code.co_filename, reason))
                    place = file, code.co_firstlineno, code.co_name
                    self.context.out.add_row(
                        RecompileRow(self.context.at.step_number, *place, reason[:_REASON_CHARS_MOST])
                    )
        except Exception as error:
            self.context.out.lack(self.name, give_up("the reason for a recompile", error))
