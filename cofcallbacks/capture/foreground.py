"""`cof run`: the command keeps the terminal, gets the signals, and its exit status becomes ours."""

import contextlib
import os
import shutil
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from cofcallbacks.capture.child import Child
from cofcallbacks.capture.last_lines import print_last_lines
from cofcallbacks.capture.providers import check_can_run
from cofcallbacks.capture.session import Session
from cofcallbacks.errors import InputError, give_up, is_disabled
from cofcallbacks.store.paths import link_as_latest, timed_record

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_KERNEL = 0x80


def _become(command: Sequence[str]) -> NoReturn:
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        raise InputError(f"{command[0]} could not be started ({error.strerror}).") from None


def run_in_foreground(command: Sequence[str], providers: Sequence[str], output: Path | None) -> int:
    if not shutil.which(command[0]):
        hint = f" For a script, write: cof run -- python {command[0]}" if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]} is not a program that can be run here.{hint}")
    if is_disabled():
        _become(command)
    check_can_run(providers, command)
    record = output or timed_record()
    try:
        session = Session(command, os.environ, providers, record, from_start=True)
    except OSError as error:
        raise InputError(f"{record} cannot hold a record ({error.strerror}). Choose another folder with -o.") from None
    try:
        child = Child(session.command, session.env)
    except OSError as error:
        session.discard()
        raise InputError(f"{command[0]} could not be started ({error.strerror}).") from None
    if output is None:
        with contextlib.suppress(OSError):  # Some file systems have no links.
            link_as_latest(record)

    def pass_on(received: signal.struct_siginfo | None) -> None:
        # The terminal sends its Ctrl-C to the command as well. A second one would cut short its clean-up.
        if received and received.si_code != _FROM_THE_KERNEL:
            child.send_signal(received.si_signo)

    child.watch(_PASSED_ON, [session.tick], pass_on)
    returncode = child.wait()
    try:
        outcome = session.finish(child)
    except Exception as error:
        give_up("the launcher's part of the record", error)
    else:
        print_last_lines(session.record, record, outcome)
    return returncode if returncode >= 0 else 128 - returncode
