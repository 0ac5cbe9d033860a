"""Sends itself Ctrl-C during its first call, and checks that the same call then works.

interrupted.py PLACE MOMENT    at that step of the code whose file names hold PLACE
interrupted.py                 prints how many such steps each place has
"""

import faulthandler
import gc
import json
import signal
import sys
import threading
from collections import Counter

import numpy as np

import kernport as kp

PLACES = "binding", "importlib", "cffi", "threading", "tempfile", "kernport_jit", "plugin", ".py"
X = np.random.default_rng(0).random((256, 256), np.float32)


def is_right():
    wanted = np.exp(X) / np.exp(X).sum(-1, keepdims=True)
    return np.allclose(kp.softmax(X), wanted) and kp.which("softmax", X) != "fallback"


def watched(at_step):
    def watch(frame, event, _):
        if event in ("call", "c_return"):  # where Python looks for signals
            at_step(frame.f_code.co_filename)

    sys.setprofile(watch)
    try:
        kp.softmax(X)
    finally:
        sys.setprofile(None)


def count_steps():
    files = []
    watched(files.append)
    counts = Counter(files)
    return {place: sum(n for file, n in counts.items() if place in file) for place in PLACES}


def interrupt(place, moment):
    def at_step(file):
        nonlocal moment
        if place in file and (moment := moment - 1) == -1:
            signal.raise_signal(signal.SIGINT)

    try:
        watched(at_step)
    except KeyboardInterrupt:
        pass
    else:
        assert moment >= 0, "the interrupt was lost"
    gc.collect()
    # A lock that this thread has leaked stops only another.
    results = []
    thread = threading.Thread(target=lambda: results.extend([is_right(), kp.neg(X[0])[0] < 0]))
    thread.start()
    thread.join()
    assert results == [True, True]
    assert is_right()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)
    if sys.argv[1:]:
        interrupt(sys.argv[1], int(sys.argv[2]))
    else:
        print(json.dumps(count_steps()))
