"""A jitted function gives what the plain one would, whatever it reads besides its arguments."""

import gc
import random
import sys
import time
import weakref
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from textwrap import dedent
from types import SimpleNamespace

import numpy as np
import pytest

import kernport as kp
from kernport_graph import jit
from tests.core.stand_in import StandIn
from tests.helpers import normal
from tests.plugins.graph.test_jit import counted

X = np.arange(1, 5, dtype=np.float32)
IMPORTS = """
import enum, heapq, itertools, logging, operator, os, random
from collections import UserDict, defaultdict, deque, namedtuple
from functools import cached_property, lru_cache, partial, reduce, singledispatch
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
import numpy as np, kernport as kp
from kernport_graph import as_tensor, cond, host_call, jit, while_loop
"""


def script(source):
    """Its variables. Each script defines `f`, and has `w`, a matrix, and `v`, a vector."""
    variables = {"__name__": "script", "w": normal(4, 4), "v": normal(4)}
    exec(IMPORTS + dedent(source), variables)
    return variables


def agree(source, change=""):
    """Run two copies of a script side by side, and give the jitted function."""
    ours, theirs = script(source), script(source)
    fast = jit(lambda x: ours["f"](x))
    for turn in range(6):
        found, wanted = fast(X + turn), theirs["f"](X + turn)
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6, strict=True)
        if turn in (1, 3):
            for variables in ours, theirs:
                exec(change, variables)
    for name in "wv":
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5, atol=1e-6)
    return fast


LAYER = """
class Layer:
    shift = 1
    def __init__(self, w): self.w, self.k = w, 2
    def __call__(self, x): return x @ self.w * self.k + self.shift
    def __matmul__(self, x): return x @ self.w
    @property
    def double(self): return self.k * 2
    @cached_property
    def cached(self): return self.k * 3
    @classmethod
    def shifted(cls, x): return x + cls.shift
    @jit
    def fast(self, x): return x * self.k
m = Layer(w)
"""

ASSIGNED = [
    ("s = lru_cache(lambda: SimpleNamespace(k=2))\nf = lambda x: x * s().k", "s().k += 1"),
    ("k = 2\ns = lru_cache(lambda: k)\nf = lambda x: x * s()", "k += 1; s.cache_clear()"),
    ("s = lru_cache(lambda: kp.exp(v))\nf = lambda x: x * s()", "s()[0] += 1"),
    ("class D(dict): __getattr__ = dict.get\nd = D(k=2)\nf = lambda x: x * d.k", "d['k'] += 1"),
    ("K = enum.Enum('K', 'A')\nd = {K.A: 2}\nf = lambda x: x * d[K.A]", "d[K.A] += 1"),
    (LAYER + "ms = [m, m]\nf = lambda x: x * ms[round(0.9)].shift", "Layer.shift += 1"),
    (LAYER + "f = lambda x: x * m.double", "Layer.double = property(lambda self: 7)"),
    ("k = 2\nf = lambda x: x * k", "k += 1"),
    ("k = 0.0\nf = lambda x: np.copysign(x, k)", "k = -k"),
    ("f = lambda x: x @ w", "w = w * 2"),
    ("g = kp.exp\nf = lambda x: g(x)", "g = kp.neg"),
    ("k = 2\ng = lambda x: x * k\nf = lambda x: g(x) + 1", "k += 1"),
    ("f = lambda x: abs(x)", "abs = kp.neg"),
    ("def make(k): return lambda x: x * k\nf = make(2)", "f.__closure__[0].cell_contents += 1"),
    (
        "def make(k): return lambda x: sum(x * k for _ in range(2))\nf = make(2)",
        "f.__closure__[0].cell_contents += 1",
    ),
    (
        "def make(k):\n class A:\n  def __add__(self, x): return x * k\n return A()\n"
        "a = make(2)\nf = lambda x: a + x",
        "type(a).__add__.__closure__[0].cell_contents += 1",
    ),
    ("def f(x, k=[2]): return x * k[0]", "f.__defaults__[0][0] += 1"),
    ("def f(x, *, k=2): return x * k", "f.__kwdefaults__['k'] += 1"),
    ("ks = [2]\nf = partial(lambda ks, x: x * ks[-1], ks)", "ks.append(len(ks) + 5)"),
    ("ws = [w]\nf = lambda x: reduce(lambda a, b: a @ b, ws, x)", "ws.append(w * 2)"),
    ("ws = [v, v]\nf = lambda x: kp.concat([*ws, x])", "ws[1] = ws[1] + 1"),
    ("ks = [1.0, 2, 3, 4]\nf = lambda x: kp.add(x, ks)", "ks[1] += 1"),
    ("c = {'k': 2}\nf = lambda x: x * c['k'] + c.get('b', 0)", "c['b'] = c.get('b', 0) + 1"),
    ("c = {'a': 2}\nf = lambda x: x * sum(c.values())", "c[len(c)] = 1"),
    ("c = {'eps': 1.0}\nf = lambda x: kp.rms_norm(x, **c)", "c['eps'] *= 9"),
    ("c = {1}\nf = lambda x: x if 2 in c else -x", "c ^= {2}"),
    ("c = []\nf = lambda x: x * 2 if c else -x", "c.append(0)"),
    ("c = UserDict(k=2)\nf = lambda x: x * c['k']", "c['k'] += 1"),
    ("c = defaultdict(int)\nf = lambda x: x + c['k']", "c['k'] += 1"),
    ("c = SimpleNamespace(a=SimpleNamespace(k=2))\nf = lambda x: x * c.a.k", "c.a.k += 1"),
    ("c = ModuleType('c')\nc.k = 2\nf = lambda x: x * c.k", "c.k += 1"),
    ("class C: __slots__ = 'k'\nc = C()\nc.k = 2\nf = lambda x: x * c.k", "c.k += 1"),
    ("P = namedtuple('P', 'k')\np = P(2)\nf = lambda x: x * p.k", "p = P(p.k + 1)"),
    (LAYER + "f = m", "m.w, m.k = m.w * 2, m.k + 1"),
    (LAYER + "f = m", "Layer.shift += 1"),
    (LAYER + "f = m", "m.shift = m.shift + 1"),
    (LAYER + "f = m", "Layer.__call__ = lambda self, x: -x"),
    (LAYER + "f = lambda x: m @ x", "m.w = m.w * 2"),
    (LAYER + "f = lambda x: x * m.double", "m.k += 1"),
    (LAYER + "f = lambda x: x * m.cached", "m.cached += 1"),
    (LAYER + "f = lambda x: Layer.shifted(x)", "Layer.shift += 1"),
    (LAYER + "f = lambda x: Layer(w)(x)", "Layer.shift += 1"),
    (LAYER + "f = m.fast", "m.k += 1"),
    (LAYER + "f = lambda x: x * getattr(m, 'k' + '', 0) + getattr(m, 'b', 0)", "m.b = m.k = 7"),
    (LAYER + "f = lambda x: x * vars(m)['k']", "m.k += 1"),
    (LAYER + "f = lambda x: x * int('{0.k}'.format(m))", "m.k += 1"),
    (LAYER + "f = lambda x: x * max([m], key=id).k", "m.k += 1"),
    (LAYER + "ms = [m, Layer(w)]\nf = lambda x: sum(each(x) for each in ms)", "ms[1].k += 1"),
    (
        LAYER + "class B(Layer):\n def __call__(s, x): return super().__call__(x)\nf = B(w)",
        "f.k += 1",
    ),
    (
        "class C:\n def __getattr__(self, name): return table[name]\n"
        "table, c = {'k': 2}, C()\nf = lambda x: x * c.k",
        "table['k'] += 1",
    ),
    ("k = 2\nf = lambda x: cond(kp.max(x) > 0, lambda: x * k, lambda: x)", "k += 1"),
    ("k = 2\nf = lambda x: while_loop(lambda s: kp.max(s) < 50, lambda s: s * k, x)", "k += 1"),
    ("k = 2\ndef f(x):\n match k:\n  case 2: return x\n return -x", "k += 1"),
    ("q = kp.quantize(w, 'f32')\nf = lambda x: kp.linear(x, q)", "q = kp.quantize(w := -w, 'f32')"),
]


@pytest.mark.parametrize(("source", "change"), ASSIGNED)
def test_what_is_assigned_anew_is_seen(source, change):
    assert agree(source, change).graph(X).calls


BY_NUMPY = [
    "x * w[[1], 2]",
    "x * v[0]",
    "x * w[1, 2]",
    "x * float(v[1])",
    "x * (v * 2)",
    "x * v.sum()",
    "x * np.exp(v)",
    "x * v.astype(np.float16)",
    "x * np.array(v)",
    "x @ w.T.copy()",
    "x @ np.ascontiguousarray(w.T)",
    "x * w.T.reshape(-1)[:4]",
    "x * w[[0, 2]][1]",
    "x * w[v > -9, 0]",
    "x * max(v)",
    "x * [*v][2]",
    "sum(x * each for each in v)",
    "sum(x * a * b for a, b in zip(v, w))",
    "x * sum(row for row in w)",
    "sum(x * a * d for a, _, _, d in w)",
    "sum(x * a * d for a, _, _, d in [v, v])",
    "sum(x * each for each in [w, v][round(0.9)])",
    "(lambda rows: x * rows)([v, w][round(0.9)][[0, 1]])",
    "x * np.stack([v, v])[0]",
    "x * v.tolist()[0]",
    "x * v.flat[0]",
    "x * v.data[0]",
    "x * 2 if v[0] > 0 else -x",
    "x * 2 if v[:1] else -x",
    "kp.add(x, [v, v])[0]",
    "kp.linear(x, kp.quantize(w, 'f32'))",
    "x * np.lib.stride_tricks.sliding_window_view(v, 4)[0]",
]


@pytest.mark.parametrize("formula", BY_NUMPY)
def test_what_numpy_has_read_is_seen_to_change(formula):
    assert agree(f"f = lambda x: {formula}", "v *= -2; w *= -2").graph(X).calls


ALIASES = [
    "a = v.astype('>f4')\nb = a",
    "a = np.zeros(17, np.uint8)[1:].view(np.float32)\na[:] = v\nb = a",
    "a = np.zeros(17, np.uint8)[1:].view(np.float32)\na[:] = v\nb = np.broadcast_to(a, 4)",
    "a, b = v, v[:]\nb.flags.writeable = False",
    "a, b = v, np.frombuffer(v.data.toreadonly(), np.float32)",
    "a, b = v, v.data",
    "a, b = v, np.from_dlpack(v)\nb.flags.writeable = False",
    "a, b = v, type('Wrapper', (), {'__array__': lambda *_, **__: v})()",
    "a, b = v, type('Copier', (), {'__array__': lambda *_, **__: v.copy()})()",
    "a = np.frombuffer(raw := bytearray(v.tobytes()), np.float32)\n"
    "b = np.frombuffer(raw, np.float32)\nb.flags.writeable = False",
    "a = b = v\nv.flags.writeable = False",
]


@pytest.mark.parametrize("formula", ["kp.exp(b) * x", "x * np.exp(b)", "x * as_tensor(b)"])
@pytest.mark.parametrize("source", ALIASES)
def test_so_is_any_view_of_memory_that_can_change(source, formula):
    agree(f"{source}\nf = lambda x: {formula}", "a.flags.writeable = True; a *= -2")


BY_REFERENCE = [
    "x + w[: len(x), :4] + [w, w][1:][0] + w.astype(np.float32, copy=False)",
    "x @ w + v",
    "w.T[1:].reshape(3, 1, 4) * x + w[0] + v[None, :][0]",
    "x * np.broadcast_to(np.asarray(v), w.shape) * len(w) * w.shape[0]",
    "sum(x * row for row in w)",
    "kp.concat([x * a + b for a, b in zip(w, [v] * 4)])",
    "kp.linear(x, w, bias=v) + np.where(x > 2, v, x) + np.zeros_like(v)",
    "kp.linear(x, **{'w': w})",
    "sum(x @ named[f'w{i}'] + named['v' + str(i)] + w[-i, :] + named['v%d' % i] for i in [1])",
    "cond(kp.max(x) > 0, lambda: v, lambda: x)",
    "host_call(np.add, x, v, returns=((4,), np.float32))",
    "host_call(lambda x: x + v * 2, x)",
    "[print(end=''), logging.getLogger('a').debug('b'), x + v][2]",
]


@pytest.mark.parametrize("formula", BY_REFERENCE)
def test_an_array_that_only_the_graph_reads_needs_no_new_trace(formula):
    source = (
        f"traces, named = [], dict(w1=w, v1=v)\ndef f(x):\n traces.append(1)\n return {formula}"
    )
    fast = agree(source, "v *= -2; w *= -2")
    assert fast.__wrapped__.__closure__[0].cell_contents["traces"] == [1]


LOCAL = [
    "t = np.zeros(4, np.float32); t += x; return t",
    "t = np.ones(4); t *= x; return t * 2",
    "t = np.ones((2, 4), np.float32, order='F'); kp.add(t[1], x, out=t[0]); return t",
    "t = np.zeros(4, np.float32); a = x + t; kp.add(t, x, out=t); return a + t",
    "t = v.copy(); t += x; return t",
    "t = np.zeros((3, 4), np.float32); kp.scatter_rows(x[None], [len(v) - 3], out=t); return t",
]


@pytest.mark.parametrize("body", LOCAL)
def test_a_local_array_starts_afresh(body):
    assert agree(f"def f(x): {body}", "v *= 2").graph(X).calls


UNREPLAYABLE = [
    "def f(x): y = x * v; np.multiply(v, 0.5, v); return y",
    "def f(x): y = x * v; np.add.at(v, [0], 1); return y",
    "def f(x): t = np.zeros(4, 'f'); a = x * t; t[0] = 1; b = x * t; t[0] = 0; return a + b",
    "s = [*range(9)]\nf = lambda x: x * heapq.heappop(s)",
    "s = [0]\ndef f(x): s[0] += 1; return x * sum(s)",
    "s = SimpleNamespace(n=0)\ndef f(x): s.n += 1; return x * vars(s)['n']",
    "s = deque([1, 2], 2)\ndef f(x): s.append(5); return x * s[0]",
    "s = defaultdict(list)\ndef f(x): s[0].append(x * 2); return s[0][0]",
    "s = UserDict(h=v)\ndef f(x): s['h'] = s['h'] + x; return s['h']",
    "s = SimpleNamespace(n=0, h=v)\n"
    "def f(x):\n try: s.h = s.h + x\n finally: s.n += 1\n return s.h * s.n",
    "s = []\n@contextmanager\ndef scope():\n s.append(1)\n try: yield\n finally: s.pop()\n"
    "def f(x):\n with scope(): return x * os.path.exists('.')",
    "def f(x):\n for k in 1, 2, 3: x = host_call(lambda y: y * k, x)\n return x",
    "def f(x):\n t = np.ones(4, 'f')\n"
    " cond(x[0] > 2, lambda: t.fill(2) or x, lambda: x)\n return x * t",
    "def f(x):\n try: return x * float(x[0])\n except Exception: return x",
    "f = lambda x: x + isinstance(x, np.ndarray | list) + hasattr(x, 'tolist')",
    "f = lambda x: x + np.isscalar(x[0])",
    "g = singledispatch(lambda x: x)\ng.register(np.ndarray, kp.neg)\nf = lambda x: g(x)",
    "def f(x): t = np.zeros(4, np.float32); kp.add(t, x, out=t); return t * 2",
    "def f(x): t = np.zeros(4, np.float32); u = t[:2]; t += x; return u * 2",
    "def f(x): t = np.zeros(4, np.float32); a = x + t; t[0] = 1; return a + t",
    "def f(x): t = np.zeros(4, np.float32); t[:2] = x[2:]; return t",
    "def f(x): t = np.zeros(4, 'f'); cond(x[0] > 2, lambda: kp.exp(x, t), lambda: x); return t",
    "def f(x): kp.add(v, x, out=v); return v * 2",
    "def f(x): y = x * v; v[0] += 1; return y",
    "def f(x): y = x * v; np.negative(v, out=v); return y",
    "def f(x): v.fill(0); return kp.add(v, x, out=v)",
    "def f(x): t = as_tensor(v); t += x; return x",
    "def f(x):\n global v\n v = kp.tanh(x + v)\n return v",
    "n = 0\ndef f(x):\n global n\n n += 1\n return x * n",
    "n = 0\ndef f(x):\n global n, v\n n += 1\n v = x * n\n return v",
    "s = SimpleNamespace(on=True)\ndef f(x): s.on = not s.on; return x * s.on",
    "s = SimpleNamespace()\ndef f(x): s.t = np.zeros(4, 'f'); s.t += x; return s.t",
    "s = {'t': 0.0}\ndef f(x): s['t'] += 0.5; return x * s['t']",
    "s = []\ndef f(x): s.append(x * 2); return kp.sum(kp.concat(s)) * x",
    "s = []\ndef f(x): s.append(1); return x * len(s)",
    "s = [*range(9)]\nf = lambda x: x * s.pop()",
    "s = itertools.count()\nf = lambda x: x * next(s)",
    "s = (n for n in range(9))\nf = lambda x: x * next(s)",
    "s = np.random.default_rng(0)\nf = lambda x: x + s.random(4, np.float32)",
    "s = random.Random(0)\nf = lambda x: x + s.random()",
    "f = lambda x: x + isinstance(x, np.ndarray)",
    "f = lambda x: x + (type(x) is np.ndarray)",
]


@pytest.mark.parametrize("source", UNREPLAYABLE)
def test_what_no_replay_could_repeat_runs_directly(source):
    agree(source)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: time.perf_counter_ns() % 10**9,
        lambda: np.random.rand(),
        lambda: np.random.default_rng().random(),
        lambda: random.random(),
    ],
)
def test_the_clock_and_random_numbers_are_read_each_time(draw):
    fast = jit(lambda x: x + draw())
    assert len({fast(np.zeros(1))[0] for _ in range(3)}) == 3
    with pytest.raises(kp.Unsupported, match="runs directly: it "):
        fast.graph(np.zeros(1))


def test_state_that_is_made_at_the_first_call_is_replayed_afterwards():
    source = """
        s, traces = SimpleNamespace(table=None), 0
        @lru_cache
        def ones(n): return np.ones(n, np.float32)
        def f(x):
            global traces
            traces += 1
            if s.table is None:
                s.table = np.arange(4)
            return x * s.table + ones(4)
    """
    assert agree(source).__wrapped__.__closure__[0].cell_contents["traces"] == 2


def test_a_flag_keeps_a_trace_for_each_value_and_constant_change_stops_the_tracing():
    state, traces = SimpleNamespace(k=0), []

    @jit
    def scale(x):
        traces.append(hasattr(x, "storage"))
        return x * state.k

    for state.k in [0, 1] * 5:
        assert (scale(X) == X * state.k).all()
    assert traces == [True, True]
    for state.k in range(300):
        assert (scale(X) == X * state.k).all()
    assert sum(traces) < 16


@pytest.mark.parametrize("written", [0, 1], ids=["argument", "captured"])
def test_an_argument_may_be_a_captured_array(written):
    def negate(x):
        target = (x, v)[written]
        kp.neg(target, out=target)
        return x + v

    fast, v = jit(negate), X.copy()
    fast(X.copy())
    v[:] = X
    assert (fast(v) == -2 * X).all()


def test_a_container_that_is_passed_in_may_be_changed():
    @jit
    def step(state, history):
        state["h"] = state["h"] + 1
        history.append(state["h"])

    state, history = {"h": X}, []
    for _ in range(3):
        step(state, history)
    assert [each[0] for each in history] == [2, 3, 4]


def test_a_subclass_of_a_container_arrives_as_it_is():
    fast = jit(lambda table: table["x"] + table["missing"])
    assert (fast(defaultdict(lambda: 2, x=X)) == X + 2).all()


def test_a_part_of_a_captured_array_is_updated_in_the_graph():
    source = "def f(x): w[0] += x; return x"
    assert agree(source).graph(X).calls


@pytest.mark.slow
def test_pytorch_s_tensors_and_generators_are_state_too():
    source = "import torch\ntorch.manual_seed(0)\nt = torch.from_numpy(w)\n"
    assert agree(source + "f = lambda x: kp.linear(x, t)", "t *= 2").graph(X).calls
    agree(source + "f = lambda x: kp.linear(x, t)", "t.data = t * 2")
    parameter = "p = torch.nn.Parameter(t)\nf = lambda x: x @ p.detach().numpy() * p.shape[0]"
    agree(source + parameter, "w *= 2")
    noisy = jit(script(source + "f = lambda x: x + torch.rand(4).numpy()")["f"])
    assert (noisy(X) != noisy(X)).all()


def test_a_device_follows_the_captured_arrays_of_the_host():
    backend, v = StandIn(), X.copy()
    fast = jit(lambda x: x * v)
    with kp.using(backend):
        for _ in range(3):
            v += 1
            assert (np.asarray(fast(kp.to_device(X, backend.device))) == X * v).all()


@dataclass(frozen=True, slots=True)
class Result:
    values: np.ndarray
    more: dict = field(default_factory=dict)


def test_dataclasses_go_in_and_come_out():
    fast = jit(slow := counted(lambda r: Result(r.values + 1, OrderedDict(twice=r.values * 2))))
    result = fast(fast(Result(X, OrderedDict(twice=X))))
    assert type(result.more) is OrderedDict
    np.testing.assert_array_equal([result.values, result.more["twice"]], [X + 2, X * 2 + 2])
    assert slow.traces == 1


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda y: SimpleNamespace(y=y), lambda box: box.y),
        (lambda y: (each for each in [y]), next),
        (lambda y: lambda: y, lambda box: box()),
    ],
)
def test_any_other_object_that_is_returned_holds_arrays(pack, unpack):
    fast = jit(lambda x: pack(x + 1))
    assert all((unpack(fast(X * n)) == X * n + 1).all() for n in range(3))


def test_a_method_keeps_neither_its_objects_nor_their_arrays_alive():
    class Layer:
        def __init__(self):
            self.w, self.parts = normal(4, 4), {"owner": [self], "step": self.step}

        def step(self, x):
            return x @ self.parts["owner"][0].w

        @jit
        def __call__(self, x):
            return self.parts["step"](x)

    layers = [Layer() for _ in range(24)]
    assert all(np.allclose(layer(X), X @ layer.w) for layer in layers * 2)
    references = [weakref.ref(each) for layer in layers for each in (layer, layer.w)]
    del layers
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_an_array_that_is_replaced_is_let_go():
    state = SimpleNamespace(w=normal(4, 4))
    fast, old = jit(lambda x: x @ state.w), weakref.ref(state.w)
    fast(X)
    state.w = normal(4, 4, seed=1)
    fast(X)
    gc.collect()
    assert old() is None


def test_another_tracer_is_put_back():
    before = sys.gettrace()
    sys.settrace(tracer := lambda *_: None)
    try:
        jit(lambda x: x + 1)(X)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)


def test_long_functions_are_followed():
    lines = "\n".join(f" x = x + c.k{n}" for n in range(300))
    state = "c = SimpleNamespace(**{f'k{n}': 1 for n in range(300)})"
    assert agree(f"{state}\ndef f(x):\n{lines}\n return x", "c.k299 += 1").graph(X).calls
