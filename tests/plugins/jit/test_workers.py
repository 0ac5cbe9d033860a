import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import kernport as kp
from kernport_jit import Kernel
from kernport_jit.backend import Portable
from kernport_jit.language import require
from tests.helpers import normal, python

SET_UP = """
        import os, signal, threading, time
        kp.set_threads(3)
        rng = np.random.default_rng(0)
        x, w = rng.random((64, 1024), "f"), kp.quantize(rng.random((1024, 1024), "f"), "f32")
        wanted = kp.linear(x, w)
"""


@Kernel
def count(task, limit, out):
    require(task < limit)
    (out.data + task).fetch_add(1)


def counting_batch(tasks, cost, limit=2**62):
    batch = next(each for each in kp.backends() if each.name == "portable").recording()
    batch.launch(count, tasks, cost, limit, counts := np.zeros(tasks, np.int64))
    return batch, counts


@pytest.mark.parametrize("threads", [1, 2, 5, 64])
@pytest.mark.parametrize("tasks", [1, 2, 3, 1000, 100_003])
def test_each_task_runs_exactly_once(threads, tasks, restore_threads):
    kp.set_threads(threads)
    batch, counts = counting_batch(tasks, cost=1e7)
    for _ in range(50):
        batch.replay()
    assert (counts == 50).all()


def test_long_work_is_cut_into_slices_between_which_python_handles_signals():
    batch, counts = counting_batch(1000, cost=10e9)
    batch.replay()
    assert len(batch.slices) == 40
    assert (counts == 1).all()


def test_a_fault_in_any_task_stops_the_batch_and_frees_the_pool():
    batch, _ = counting_batch(1000, cost=1e7, limit=999)
    batch.launch(count, 5, 1e7, 5, later := np.zeros(5, np.int64))
    with pytest.raises(kp.OutOfRange, match="count"):
        batch.replay()
    assert not later.any()
    batch, counts = counting_batch(1000, cost=1e7)
    batch.replay()
    assert (counts == 1).all()


@pytest.mark.parametrize("threads", [2, 5])
def test_a_caller_that_sleeps_is_woken_once_every_task_is_done(threads, restore_threads):
    kp.set_threads(threads)
    impatient = Portable(replace(Portable().library.isa, spins=0)).recording()
    impatient.launch(count, 20_000, 1e7, 2**62, counts := np.zeros(20_000, np.int64))
    counting_batch(1000, cost=1e7)[0].replay()  # Workers keep the loop that they start with.
    for turn in range(1, 2000):
        impatient.replay()
        assert counts.min() == counts.max() == turn


def test_python_threads_may_call_at_once():
    w, inputs = kp.quantize(normal(512, 512), "q4_0"), [normal(n, 512) for n in range(1, 41)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda x: kp.linear(x, w).tobytes(), inputs * 10))
    assert found == [kp.linear(x, w).tobytes() for x in inputs] * 10


def test_a_small_call_starts_no_worker():
    code = "import threading; kp.softmax(np.ones(64, 'f')); print(threading.active_count())"
    assert python(code, KERNPORT_THREADS=4).stdout == "1\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_both_sides_of_a_fork_go_on_with_workers_of_their_own():
    code = """
        child = os.fork()
        right = (kp.linear(x, w) == wanted).all() and kp.exp(np.float16(0)) == 1
        if child == 0:
            os._exit(0 if right and threading.active_count() == 3 else 1)
        print(right, os.waitpid(child, 0)[1])
    """
    assert python(SET_UP + code).stdout == "True 0\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_workers_sleep_in_the_kernel_and_wake_for_work():
    code = """
        def asleep():
            workers = [each.native_id for each in threading.enumerate() if each.daemon]
            states = [open(f"/proc/self/task/{each}/status").read() for each in workers]
            return states if all("State:\\tS" in each for each in states) else None

        def settle():
            while not (states := asleep()) or time.sleep(0.1) or states != asleep():
                pass
            return [each.split("voluntary_ctxt_switches")[1] for each in states]

        before = settle()
        kp.linear(x, w)
        print(len(before), all(old != new for old, new in zip(before, settle())))
    """
    assert python(SET_UP + code).stdout == "2 True\n"


def test_ctrl_c_stops_a_long_replay_and_the_next_call_is_right():
    code = """
        from kernport_graph import jit

        @jit
        def prefill(big, finished):
            for _ in range(1000):
                big = kp.linear(big, w)
            finished += big[0, :1]

        big, finished = np.ones((8192, 1024), "f"), np.zeros(1, "f")
        prefill.compile(big, finished)
        try:
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            prefill(big, finished)
        except KeyboardInterrupt:
            print(finished, (kp.linear(x, w) == wanted).all())
    """
    assert python(SET_UP + code).stdout == "[0.] True\n"
