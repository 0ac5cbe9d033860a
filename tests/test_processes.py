"""Pickles, forks and exits."""

import multiprocessing
import os
import pickle
import sys

import numpy as np
import onnx
import pytest

import kernport as kp
from kernport_graph import jit
from kernport_onnx import InferenceSession
from tests.helpers import normal, python, run
from tests.plugins.onnx.written import model

LAYER = "layer (float[n, 64] x) => (float[n, m] y) { y = MatMul(x, w) }"
FEEDS = {"x": normal(3, 64)}
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")

POOL = """
import multiprocessing, sys
import numpy as np
import kernport as kp
from kernport_graph import jit
from kernport_onnx import InferenceSession

traces, sessions = [], []

@jit(varying={"x": {0: "rows"}})
def decorated(x):
    traces.append(1)
    return kp.softmax(x * 2)

def plain(x):
    return x + 1

def task(x, w, functions, session):
    sessions.append(session)
    results = kp.linear(x, w), *(each(x) for each in functions), *session.run(None, {"x": x})
    return [each.tobytes() for each in results], len(traces), len(set(sessions))

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    shared = kp.quantize(rng.random((512, 64)), "q4_0"), [decorated, jit(plain)]
    session = InferenceSession(sys.argv[1])
    tasks = [(rng.random((rows, 64), "f"), *shared, session) for rows in (70, 80, 90)]
    wanted = [task(*each) for each in tasks]
    sessions.clear()
    with multiprocessing.get_context(sys.argv[2]).Pool(1) as pool:
        print(pool.starmap(task, tasks, 1) == wanted)
"""

BUSY = """
        import os, signal, sys, threading, time
        from kernport_graph import jit

        kp.set_threads(3)
        x, w = np.ones((64, 256), "f"), kp.quantize(np.ones((256, 256)), "f32")
        graph = jit(lambda x: kp.linear(x, w) + 1)
        calls = [lambda: kp.linear(x, w), lambda: graph(x), lambda: graph(x[:1])]
        wanted = [call() for call in calls]

        def right():
            return all((call() == each).all() for call, each in zip(calls, wanted))

        def repeat(call):
            while True:
                call()

        for call in calls:
            threading.Thread(target=repeat, args=[call], daemon=True).start()
"""


@jit
def doubled(x):
    return x * 2


class Layer:
    @jit
    def forward(self, x):
        return x * 3


@pytest.fixture
def path(tmp_path):
    onnx.save(model(LAYER, w=normal(64, 8192)), tmp_path / "layer.onnx")
    return tmp_path / "layer.onnx"


@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_a_pool_s_worker_gets_the_same_results_and_traces_once(method, path, tmp_path):
    (script := tmp_path / "pool.py").write_text(POOL)
    assert run(sys.executable, script, path, method, KERNPORT_THREADS=2).stdout == "True\n"


def test_a_module_s_jitted_functions_and_methods_pickle_by_name():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert pickle.loads(pickle.dumps(Layer().forward))(np.ones(1, "f")) == 3


def test_cloudpickle_takes_a_script_s_function_to_a_process_that_lacks_the_script(tmp_path):
    sender = """
        import cloudpickle
        from kernport_graph import jit

        w = kp.quantize(np.ones((2, 32)), "f32")

        @jit(varying={"x": {0: "rows"}})
        def layer(x):
            return kp.linear(x, w)

        layer(np.ones((1, 32), "f"))
        open("sent", "wb").write(cloudpickle.dumps([layer, jit(lambda x: layer(x) + 1)]))
    """
    receiver = """
        import pickle
        print(*[each(np.ones((3, 32), "f")).sum() for each in pickle.load(open("sent", "rb"))])
    """
    python(sender, cwd=tmp_path)
    assert python(receiver, cwd=tmp_path).stdout == "192.0 198.0\n"


def test_a_session_pickles_as_its_path_or_its_bytes_with_its_providers(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    sessions = [InferenceSession(x, providers=["fallback"]) for x in (path.name, path.read_bytes())]
    by_path, by_bytes = map(pickle.dumps, sessions)
    monkeypatch.chdir("..")
    assert len(by_path) < 1000
    for twin in map(pickle.loads, (by_path, by_bytes)):
        assert (twin.run(None, FEEDS)[0] == sessions[0].run(None, FEEDS)[0]).all()
        assert [each.name for each in twin._backends] == ["fallback"]


def test_a_session_s_pickle_does_not_turn_into_another_model(tmp_path):
    def save(folder, seed):
        (tmp_path / folder).mkdir()
        layer, path = model(LAYER, w=normal(64, 32, seed=seed)), tmp_path / folder / "layer.onnx"
        onnx.save(layer, path, save_as_external_data=True, location="data")
        return path

    data = pickle.dumps(InferenceSession(save("first", 0)))
    save("second", 1).with_name("data").replace(tmp_path / "first/data")
    with pytest.raises(kp.FileError, match="no longer holds"):
        pickle.loads(data)


@forks
def test_children_forked_amid_other_threads_calls_work_and_exit():
    code = """
        sys.setswitchinterval(1e-5)
        statuses = set()
        for turn in range(40):
            if not (child := os.fork()):
                signal.alarm(120)
                (os._exit if turn else sys.exit)(0 if right() else 1)
            statuses.add(os.waitpid(child, 0)[1])
        print(statuses, right())
    """
    assert python(BUSY + code).stdout == "{0} True\n"


def test_exit_amid_other_threads_calls():
    done = python(BUSY + "        print(right())")
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_exit_while_another_thread_compiles(tmp_path):
    code = """
        import itertools, threading, time

        def compile_forever():
            for rows in itertools.count(1):
                for format in "q4_k", "q6_k", "q8_0", "q4_0", "f16":
                    kp.linear(np.ones((rows, 256), "f"), kp.quantize(np.ones((64, 256)), format))

        kp.backends()
        from llvmlite.binding import TargetMachine

        emit, emitting = TargetMachine.emit_object, threading.Semaphore(0)
        TargetMachine.emit_object = lambda *both: emitting.release() or emit(*both)
        threading.Thread(target=compile_forever, daemon=True).start()
        emitting.acquire(), emitting.acquire()
    """
    assert python(code, KERNPORT_CACHE=tmp_path).stderr == ""


@pytest.mark.skipif(sys.platform == "win32", reason="no signal ends a process there")
def test_exit_after_ctrl_c():
    code = """
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        repeat(right)
    """
    done = python(BUSY + code, check=False)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (-2, "KeyboardInterrupt")


def test_weights_that_take_dead_ones_addresses_during_exit_get_their_own_results():
    code = """
        import atexit

        def products():
            x = np.ones((1, 32), "f")
            for value in range(20):
                w = kp.Weights("f32", (1, 32), np.full(32, value, "f"))
                yield all(kp.linear(x, w) == 32 * value for _ in range(3))
                del w

        atexit.register(lambda: print(all(products())))
        print(all(products()))
    """
    assert python(code).stdout == "True\nTrue\n"
