"""Adds the environment report to an uncaught error."""

import io
import sys
from types import TracebackType

from cofcallbacks import stderr
from cofcallbacks.env_report.report import print_env


class ErrorHook:
    def __init__(self) -> None:
        self._is_enabled, self._is_installed = True, False

    def enable(self) -> None:
        self._is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False

    def install(self) -> None:
        """From now on, an uncaught error is followed by the environment report. The hook before ours still runs."""
        if self._is_installed:
            return
        self._is_installed = True
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if shell is not None:  # IPython handles a cell's errors itself, and never calls sys.excepthook.
            shell.events.register("post_run_cell", lambda result: self._report(getattr(result, "error_in_exec", None)))
            return
        earlier_hook = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
            earlier_hook(kind, error, traceback)
            self._report(error)

        sys.excepthook = hook

    def _report(self, error: BaseException | None) -> None:
        if self._is_enabled and isinstance(error, Exception):  # Not Ctrl-C, and not sys.exit().
            try:
                print_env(text := io.StringIO())
                stderr.write(text.getvalue())
            except Exception as own_error:  # The user's error must stay the one that is seen.
                stderr.write(f"cofcallbacks: no environment report: {own_error}\n")


_hook = ErrorHook()
configure_excepthook, enable_env_report, disable_env_report = _hook.install, _hook.enable, _hook.disable
