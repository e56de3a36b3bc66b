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
from cofcallbacks.capture.processes import adopt_orphans, children, end_descendants, reap_orphans
from cofcallbacks.capture.providers import check_can_run
from cofcallbacks.capture.session import ENDED_AS_STUCK, Session
from cofcallbacks.errors import InputError, give_up, is_disabled, log
from cofcallbacks.store.paths import link_as_latest, timed_record

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_KERNEL = 0x80
_STUCK_EXIT_STATUS = 3


def _become(command: Sequence[str]) -> NoReturn:
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        raise InputError(f"{command[0]} could not be started ({error.strerror}).") from None


def run_in_foreground(
    command: Sequence[str],
    providers: Sequence[str],
    output: Path | None,
    end_stuck: bool = False,
    stuck_after_s: float | None = None,
) -> int:
    if not shutil.which(command[0]):
        hint = f" For a script, write: cof run -- python {command[0]}" if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]} is not a program that can be run here.{hint}")
    if is_disabled():
        _become(command)
    check_can_run(providers, command)
    record = output or timed_record()
    try:
        session = Session(
            command, os.environ, providers, record, from_start=True, end_stuck=end_stuck, stuck_after_s=stuck_after_s
        )
    except OSError as error:
        raise InputError(f"{record} cannot hold a record ({error.strerror}). Choose another folder with -o.") from None
    # A shell may have left us children that are no part of the job, such as the `tee` of `> >(tee log)`.
    inherited = children()
    if end_stuck:
        adopt_orphans()
    try:
        child = Child(session.command, session.env)
    except OSError as error:
        session.discard()
        raise InputError(f"{command[0]} could not be started ({error.strerror}).") from None
    if output is None:
        with contextlib.suppress(OSError):  # Some file systems have no links.
            link_as_latest(record)

    def react(received: signal.struct_siginfo | None) -> str | None:
        # The terminal sends its Ctrl-C to the command as well. A second one would cut short its clean-up.
        if received and received.si_code != _FROM_THE_KERNEL:
            child.send_signal(received.si_signo)
        return None if received else session.why_stuck()

    polls = [session.tick, *([lambda: reap_orphans([child.pid])] if end_stuck else [])]
    if why_stuck := child.watch(_PASSED_ON, polls, react):
        log.warning("cof: ending the job, as --end-stuck asks. %s", why_stuck)
        end_descendants(spared=inherited)
    returncode = child.wait()
    try:
        outcome = session.finish(child, ENDED_AS_STUCK if why_stuck else None)
    except Exception as error:
        give_up("the launcher's part of the record", error)
    else:
        print_last_lines(session.record, record, outcome, was_stuck=bool(why_stuck))
    if why_stuck:
        return _STUCK_EXIT_STATUS
    return returncode if returncode >= 0 else 128 - returncode
