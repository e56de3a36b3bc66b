"""Work that repeats on a thread beside a test or a benchmark."""

import threading
from contextlib import contextmanager


@contextmanager
def in_the_background(work, interval_s=0.0):
    stop = threading.Event()

    def repeat():
        while not stop.wait(interval_s):
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
