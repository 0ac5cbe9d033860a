"""Ctrl-C at the worst moments: just after a context variable is set."""

import sys
from contextvars import copy_context
from itertools import count

import pytest

import kernport as kp
from kernport.dispatch import intercepted
from kernport_graph import jit
from tests.helpers import nmse, normal
from tests.plugins.onnx.written import session

X = normal(3, 32)
RELU = "relu (float[n, 32] x) => (float[n, 32] y) { y = Relu(x) }"
WORK = {
    "calls": lambda: [kp.linear(X, w) for w in [kp.quantize(X, "q8_0")] * 3],
    "which": lambda: kp.which("softmax", X),
    "graph": lambda: jit(lambda x: kp.softmax(x * 2), varying={"x": {0: "n"}})(X),
    "onnx": lambda: session(RELU).run(None, {"x": X}),
}


def is_interrupted(work, moment):
    moments = count()

    def interrupt(frame, event, function):
        is_set = event == "c_return" and function.__qualname__ == "ContextVar.set"
        if is_set and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_an_interrupt_leaves_nothing_behind(work):
    def check(moment):
        before = dict(copy_context())
        interrupted = is_interrupted(work, moment)
        assert dict(copy_context()) == before
        assert not intercepted()
        assert nmse(kp.multiply(X, X), X * X) < 1e-10
        return interrupted

    work()
    assert next(moment for moment in count() if not copy_context().run(check, moment)) > 0
