"""Where the threads of a process stand, as rows of the table `hangs`."""

import threading
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from cofcallbacks.devices import workers
from cofcallbacks.devices.process import is_stopped
from cofcallbacks.errors import Unavailable
from cofcallbacks.masking import mask_text
from cofcallbacks.sampling.dump import Thread, threads_of
from cofcallbacks.sampling.frame import Stack, glance
from cofcallbacks.sampling.places import Reader
from cofcallbacks.schema.code import TRAINER, WORKER
from cofcallbacks.schema.live import IDLE, OWN_WORK, SILENT, STOPPED, HangRow

_THREADS_MOST, _WORKERS_MOST, _FRAMES_MOST = 64, 64, 200
_WORKERS_LOOP = "_worker_loop"
_TRAINERS_CALLS = (".fit", ".validate", ".test", ".predict", ".train", ".evaluate")


def _row(base: HangRow, thread: Thread, reader: Reader) -> HangRow:
    reading = reader.read(thread.stack)
    text = "\n".join(f"{frame.file}:{frame.line} {frame.function}" for frame in thread.stack[-_FRAMES_MOST:])
    row = replace(base, thread=mask_text(thread.name), is_main=thread.is_main, call=reading.call, stack=mask_text(text))
    if reading.work == TRAINER and str(reading.call).endswith(_TRAINERS_CALLS):  # That line is on every stack.
        hooks = [frame for frame in thread.stack if frame.function.startswith("on_") and "/callbacks/" in frame.file]
        frame = next(iter(hooks), thread.stack[-1])
        row.call = f"{reader.module(frame.file)}.{frame.function}"
    elif reading.own:
        row.file, row.line, row.function = mask_text(reading.own.file), reading.own.line, reading.own.function
    return row


def _is_theirs(name: str) -> bool:
    return not name.startswith("cof-")


def of_this_process(base: HangRow, main: int, stack: Stack, reader: Reader) -> Iterator[HangRow]:
    """`base.doing` is of the thread `main`, which stands at `stack`."""
    threads = sorted(threading.enumerate(), key=lambda thread: thread.ident != main)
    for thread in [thread for thread in threads if _is_theirs(thread.name)][:_THREADS_MOST]:
        if thread.ident == main:
            yield _row(base, Thread(thread.name, True, stack), reader)
        elif other := glance(thread.ident or 0):
            yield _row(replace(base, doing=None), Thread(thread.name, False, other), reader)


def _from_outside(base: HangRow, pid: int) -> tuple[HangRow, Sequence[Thread]]:
    base = replace(base, pid=pid, doing=None, state=STOPPED if is_stopped(pid) else None)
    try:
        return base, [thread for thread in threads_of(pid) if thread.stack and _is_theirs(thread.name)][:_THREADS_MOST]
    except Unavailable as reason:
        return replace(base, why_unread=mask_text(str(reason))), ()


def of_workers(base: HangRow, reader: Reader) -> Iterator[HangRow]:
    pids = workers.started_processes() if workers.why_workers_are_unknown() else workers.loader_workers()
    for pid in pids[:_WORKERS_MOST]:
        worker, threads = _from_outside(replace(base, process=WORKER), pid)
        if not threads:
            yield worker
        for thread in threads:
            # Above its loop, a forked worker still has the frames of its parent.
            at = next((n for n, frame in enumerate(thread.stack) if frame.function == _WORKERS_LOOP), None)
            row = _row(worker, thread._replace(is_main=at is not None, stack=thread.stack[at:]), reader)
            if at is not None:
                is_idle = any(frame.function == "get" for frame in thread.stack[at + 1 : at + 2])
                row.doing = IDLE if is_idle else OWN_WORK
            yield row


def of_a_silent_rank(base: HangRow, rank: int, pid: int, reader: Reader) -> Iterable[HangRow]:
    silent, threads = _from_outside(replace(base, process=SILENT, silent_rank=rank), pid)
    return [_row(silent, thread, reader) for thread in threads] or [silent]
