"""Trains, and prints what the process holds: before, after each quarter of the steps, and afterwards.

usage: python -m support.held bare|torch|lightning|transformers STEPS
"""

import gc
import json
import os
import queue
import sys

import psutil

from cofcallbacks import CofMem, CofTimer, cofrecord
from cofcallbacks.devices.base import Device
from cofcallbacks.probes import memory_leak
from cofcallbacks.recording import pace
from cofcallbacks.recording.entry import Entry
from cofcallbacks.recording.recording import under_way
from support import loops, planted
from support.records import Loop
from support.simulated import Clock


def level():
    gc.collect()
    sys._clear_type_cache()  # It keeps up to 4,096 names that C code has looked up.
    entries = sum(type(thing) is Entry for thing in gc.get_objects())
    return {"heap_bytes": Device().memory().read().ma_bytes, "files": psutil.Process().num_fds(), "entries": entries}


def on_the_writers_thread(work):
    result = queue.SimpleQueue()
    under_way[0].record.writer.call(lambda: result.put(work()))
    return result.get(timeout=120)


def main(kind, steps):
    os.environ["COF_RUN_DIR"] = "cof"
    # These histories are bounded, but take longer to fill than the test runs.
    memory_leak._POINTS, pace._MARKS_MOST = 4, 2
    # On this clock our own work costs nothing, so none of it is put off, however slow the machine.
    clock, quarters = Clock(), []
    callbacks = [CofTimer(device=clock.device()), CofMem()]

    def look(step):
        if step % (steps // 4) == 0:
            on_the_writers_thread(int)  # This flush takes all the rows. As the next begins, no file is open.
            quarters.append(on_the_writers_thread(level))

    plant, before = planted.Plant(clock.sleep, {"other": look}, forward=0.02), level()
    if kind == "bare":
        loop = Loop(*callbacks, device=clock.device(), sinks=[])
        loop.steps(steps, forward=0.02, other=lambda: plant("other")).recording.close()
    elif kind == "torch":
        with cofrecord(callbacks):
            loops.train(kind, plant, steps, epochs=steps // 100)
    else:
        planted.train(kind, callbacks, plant, steps, batches=100)
    print(json.dumps([before, *quarters, level()]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
