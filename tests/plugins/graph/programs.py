"""Writes random programs over every dtype, with state that changes from call to call.

Their arithmetic is exact, so that no rounding can hide a fault or flip a comparison. The plain copy
of a program checks that as it runs, and gives up where it is not.
"""

import random

import ml_dtypes
import numpy as np

import kernport as kp

WIDTH = 4
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "bfloat16", "float32", "float32", "float32", "float64"]

#: `{a}` and `{b}` are arrays, `{x}` is an array or a number, `{m}` a mask and `{t}` a dtype.
ARITHMETIC = [
    *("{a} + {x}", "{x} - {a}", "{a} - {x}", "{a} * {x}", "{x} * {a}", "{a} + {b}", "{a} / 2"),
    *("kp.add({a}, {x})", "kp.subtract({x}, {a})", "kp.multiply({a}, {x})", "{a} ** 2"),
    *("{a} // {x}", "{a} % {x}", "kp.leaky_relu({a}, 0.5)", "kp.pow({a}, 2)", "{a} ** 3"),
]
SUMS = [
    *("kp.sum({a}, -1, keepdims=True)", "kp.sum({a})", "{a} @ {matrix}"),
    *("kp.gemm({a}[..., None, :], {matrix})[..., 0, :]", "kp.linear({a}, {matrix})"),
]
CASTS = ["{a}.astype('{t}')", "{a}.astype('{t}')", "kp.cast({a}, '{t}')"]
SELECTIONS = [
    *("np.maximum({a}, {x})", "np.minimum({x}, {a})", "kp.clamp({a}, {x}, 9)", "kp.relu({a})"),
    *("{a} < {x}", "{a} == {x}", "{x} <= {a}", "kp.greater({a}, {x})", "kp.not_equal({x}, {a})"),
    *("np.where({m}, {a}, {x})", "kp.where({m}, {x}, {y})", "{m} & {a}", "{m} | ({a} > 1)", "~{a}"),
    *("-{a}", "abs({a})", "np.floor({a})", "np.rint({a})", "kp.max({a}, -1, keepdims=True)"),
    *("{a}.copy()", "np.concatenate([{a}[..., :1], {b}[..., 1:]], -1)", "kp.argmax({a})"),
    *("{a}[..., ::-1]", "{a}[::-1]", "{a}[0]", "{a}[..., 1:2]", "{a}[..., 2][..., None]", "{a}"),
]
ROUNDED = ["{a} / {x}", "kp.tanh({a})", "np.sqrt({a})", "kp.mean({a})", "kp.softmax({a})"]
LOCALS = ["np.zeros((n, 4), '{t}')", "np.ones(4, '{t}')", "np.full((1, 4), {number})"]
UPDATES = ["{a} += {x}", "{a} *= {x}", "{a} -= {b}", "kp.add({b}, {x}, out={a})"]
ASSIGNMENTS = ["{a}[...] = {x}", "{a}[..., 1] = {b}[..., 2]", "kp.copy({b}, out={a})"]

NUMBERS = [
    *("0", "1", "2", "-1", "3", "200", "-129", "70000", "True", "False", "0.5", "-2.0", "1.0"),
    *("np.int8(3)", "np.uint8(200)", "np.int64(2)", "np.float16(2)", "np.float32(0.5)"),
    *(
        "np.float64(2)",
        "np.True_",
        "n",
        "n",
        "n - 3",
        "n * 100",
        "n / 2",
        "n > 2",
        "n * np.int16(2)",
    ),
    *("k", "self.k", "TABLE['k']", "number", "vector[0]", "self.w[1]", "len(f'{n * 4}')"),
]
CAPTURED = ["vector", "self.w", "TABLE['w']", "matrix[1]", "alias", "FIXED", "swapped"]
MATRICES = ["matrix", "matrix.T", "SQUARE"]
CHANGES = [
    *("", "", "k = rng.choice([1, 2, 2.0, True])", "self.k += 1", "TABLE['k'] *= -1"),
    *("self.w = array(4)", "TABLE['w'] = vector", "vector = array(4)", "matrix = array(4, 4)"),
    *("refill(vector)", "refill(self.w)", "refill(matrix)", "refill(swapped)", "refill(hidden)"),
]
STATE = """
class Model: pass
self, k, matrix, hidden = Model(), 2, array(4, 4), array(4)
vector = rng.choice([array(4), matrix[2], matrix[:, 0]])
self.k, self.w = 1, rng.choice([array(4), vector, hidden])
TABLE = {'k': 0.5, 'w': array(4)}
alias, swapped, FIXED, SQUARE = hidden[::-1], array(4), array(4), array(4, 4)
swapped = swapped.astype(swapped.dtype.newbyteorder()) if swapped.dtype.kind != 'V' else swapped
alias.flags.writeable = FIXED.flags.writeable = SQUARE.flags.writeable = False
"""


class Inexact(Exception):
    """Two right ways to compute it could differ."""


def exact(*values):
    for x in map(np.asarray, values):
        if x.dtype.kind in "fV":
            limit, x = 16 if x.itemsize == 2 else 1024, x.astype(float)
            x = x[np.isfinite(x) if limit > 16 else ~np.isnan(x)]  # A narrow float overflows.
            if (abs(x) > limit).any() or (x * 4 % 1).any():
                raise Inexact


def summable(result, *operands):
    """Large terms may cancel, in any order."""
    if result.dtype.kind in "fV":
        exact(*(np.asarray(x).astype(float) for x in operands))


def castable(x, dtype):
    """C leaves open what becomes of a float that an integer cannot hold."""
    x, dtype = np.asarray(x), np.dtype(dtype)
    if x.dtype.kind in "fV" and dtype.kind in "iu":
        x, limits = x.astype(float), np.iinfo(dtype)
        if not ((x >= limits.min) & (x < limits.max)).all():
            raise Inexact


class World:
    """A program's state. Two of one seed stay alike."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        # A few dtypes for each program, so that they meet often.
        self.dtypes = rng.choices(DTYPES, k=rng.choice([1, 2, 2, 3, 5]))
        self.names = {"np": np, "kp": kp, "rng": rng, "array": self.array, "refill": self.refill}
        self.names |= {
            "exact": exact,
            "castable": castable,
            "summable": summable,
            "__name__": "program",
        }
        exec(STATE, self.names)
        self.kinds, self.rows = rng.choices(self.dtypes, k=3), rng.choice([2, 3, 4])

    def array(self, *shape, dtype=None):
        return self.refill(np.empty(shape, dtype or self.rng.choice(self.dtypes)))

    def refill(self, array):
        choices = [0, 1, 1, 2, 3]
        if array.dtype.kind in "iu":
            limits = np.iinfo(array.dtype)
            choices += [-2, -1] * (limits.min < 0)
            choices += [limits.min, limits.max, limits.max // 3] * (self.rng.random() < 0.4)
        elif array.dtype != bool:
            choices += [-2, -1, 0.5, -1.5] + [np.nan, np.inf] * (self.rng.random() < 0.1)
        array.flat = np.array(self.rng.choices(choices, k=array.size), array.dtype)
        return array

    def arguments(self):
        rng, arrays = self.rng, [self.array(self.rows, WIDTH, dtype=each) for each in self.kinds]
        if rng.random() < 0.2:
            arrays[1] = np.asfortranarray(arrays[1])
        if (matrix := self.names["matrix"]).dtype == self.kinds[2] and rng.random() < 0.3:
            arrays[2] = matrix[: self.rows] if self.rows <= len(matrix) else arrays[2]
        return self.names["self"], *arrays, rng.choice([2, 2, 2, 2, 0.5])

    def change(self):
        exec(self.rng.choice(CHANGES), self.names)
        if self.rng.random() < 0.4:
            self.rows = self.rng.choice([0, 1, 2, 3, 4, 5, 9])

    def define(self, lines):
        exec(source(lines), self.names)
        return self.names["f"]


def source(lines):
    body = "".join(f"    {line}\n" for line in ["n = a.shape[0]", *lines])
    return f"def f(self, a, b, c, number):\n    global vector, swapped\n{body}"


def write(seed):
    """A program's lines, the same with checks, and how many of its results are rounded."""
    rng, world = random.Random(~seed), World(seed)
    scope = dict(zip(["self", "a", "b", "c", "number"], world.arguments(), strict=True))
    scope |= {**world.names, "n": world.rows}
    arrays, plain, checked = ["a", "b", "c"], [], []

    def array():
        roll = rng.random()
        return arrays[-1] if roll < 0.5 else rng.choice(arrays if roll < 0.85 else CAPTURED)

    def attempt(templates, before="", after="", is_statement=False):
        parts = {
            "a": array(),
            "b": array(),
            "m": f"({array()} > 0)",
            "matrix": rng.choice(MATRICES),
        }
        parts |= {name: rng.choice([array(), f"({rng.choice(NUMBERS)})"]) for name in "xy"}
        parts |= {"t": rng.choice(world.dtypes * 3 + DTYPES), "number": rng.choice(NUMBERS)}
        if is_statement and parts["a"] == "swapped":
            return None  # Refused with an error.
        parts["v"] = name = f"v{len(plain)}"
        line = (("" if is_statement else "{v} = ") + rng.choice(templates)).format(**parts)
        lines = [each for each in (before.format(**parts), line, after.format(**parts)) if each]
        try:
            exec("\n".join(lines), scope)
        except (Inexact, ArithmeticError, IndexError, TypeError, ValueError):
            return None
        plain.append(line)
        checked.extend(lines)
        return None if is_statement else name

    steps = [
        *[(ARITHMETIC, "", "exact({v})")] * 5,
        *[(SELECTIONS,)] * 4,
        *[(CASTS, "castable({a}, '{t}')")] * 4,
        (SUMS, "", "exact({v}), summable({v}, {a}, {matrix})"),
        (LOCALS,),
    ]
    if rng.random() < 0.5:
        steps += [(UPDATES, "", "exact({a})", True)] * 2
        steps += [(ASSIGNMENTS, "[castable(each, {a}.dtype) for each in ({x}, {b})]", "", True)]
    for _ in range(rng.randrange(2, 14)):
        arrays += filter(None, [attempt(*rng.choice(steps))])
    results = [arrays[-1], *rng.choices(arrays, k=rng.randrange(2))]
    rounded = [*filter(None, [rng.random() < 0.3 and attempt(ROUNDED)])]
    end = f"return [{', '.join(results + rounded)}]"
    return [*plain, end], [*checked, end], len(rounded)


def tolerance(dtype):
    return 4 * float(ml_dtypes.finfo(dtype).eps)
