"""Random programs, with writes through views of all kinds of arrays, optimized against direct."""

import numpy as np
import pytest

import kernport as kp
from kernport.dispatch import reshape
from kernport_graph import jit
from tests.helpers import normal
from tests.plugins.graph.passes.checks import constant, frozen

WIDTH = 8


class Program:
    """The same seed makes the same choices, on arrays or on tensors with any number of rows."""

    def __init__(self, seed, arrays, captured):
        self.rng = np.random.default_rng(seed)
        self.values, self.captured = [*arrays], captured
        self.rows = arrays[0].shape[0]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def operand(self):
        """Mostly the latest, which makes chains. Each is (rows, WIDTH, WIDTH)."""
        x = self.values[-1] if self.rng.random() < 0.6 else self.pick(self.values)
        return self.pick([x, x, x, x, x, x.swapaxes(1, 2), x[::-1], x[:, :, ::-1]])

    def fixed(self, *shape):
        if self.rng.random() < 0.25:
            return self.captured[(0,) * (2 - len(shape))]
        return constant(*shape, seed=self.rng.integers(3))

    def other(self):
        kinds = [
            self.operand,
            lambda: self.operand()[:, :1],
            lambda: self.fixed(WIDTH),
            lambda: self.fixed(WIDTH)[:, None],
            lambda: self.pick([0.5, 1, -2.0, np.float32(0.25)]),
            lambda: kp.tanh(self.fixed(WIDTH, WIDTH)),
        ]
        return self.pick(kinds)()

    def unary(self):
        functions = [kp.relu, kp.tanh, kp.neg, kp.softmax, kp.copy, lambda x: x * kp.sigmoid(x)]
        return self.pick(functions)(self.operand())

    def binary(self):
        return self.pick([kp.add, kp.add, kp.multiply, kp.subtract])(self.operand(), self.other())

    def choice(self):
        mask = kp.greater(self.values[0], self.pick([0, 0.5]))
        as_number = self.pick([True, False])
        return (
            self.operand() * mask.astype(np.float32)
            if as_number
            else kp.where(mask, self.operand(), self.other())
        )

    def widened(self):
        return kp.add(self.operand().astype(np.float64), self.other()).astype(np.float32)

    def product(self):
        x = self.operand()
        if self.pick([True, False]):
            x = reshape(x, (self.rows * WIDTH, WIDTH))
        return kp.gemm(x, self.fixed(WIDTH, WIDTH)).reshape(self.rows, WIDTH, WIDTH)

    def convolution(self):
        filters = self.fixed(WIDTH, WIDTH)[:, :, None]
        return kp.conv1d(self.operand(), filters, self.pick([None, self.fixed(WIDTH)]))

    def norm(self):
        x, axis = self.operand(), self.pick([1, 2])
        x = x - kp.mean(x, self.pick([axis, 2]), keepdims=True) if self.pick([True, False]) else x
        square = kp.mean(x * x, axis, keepdims=True)
        self.maybe_write()
        return x * kp.rsqrt(square + 0.1)

    def attention(self):
        scores = kp.gemm(kp.tanh(self.operand()), self.values[0].swapaxes(1, 2)) * 0.5
        self.maybe_write()
        weights = kp.softmax(kp.add(scores, self.other()), self.pick([1, 2, 2]))
        self.maybe_write()
        return kp.gemm(weights, self.operand())

    def heads(self):
        q, k, v = (self.pick([self.values[0], kp.tanh(self.operand())]) for _ in range(3))
        split = (reshape(x, (self.rows, WIDTH, 2, WIDTH // 2)).swapaxes(1, 2) for x in (q, k, v))
        return reshape(kp.attention(*split).swapaxes(1, 2), (self.rows, WIDTH, WIDTH))

    def joined(self):
        axis, parts = self.pick([0, 1, 2]), [self.operand(), self.unary()]
        whole = kp.concat(parts, axis).swapaxes(0, axis)
        return self.pick([whole[::2], whole[whole.shape[0] // 2 :]]).swapaxes(0, axis)

    def write(self):
        x, target = self.operand(), self.pick([*self.values[1:], self.values[-1]])
        match self.rng.integers(7):
            case 0:
                target += x
            case 1:
                target[...] = kp.tanh(x)
            case 2:
                target[:, 1] = x[:, 2]
            case 3:
                kp.linear(x, self.fixed(WIDTH, WIDTH), residual=target, out=target)
            case 4:
                kp.scatter_rows(x[:, :1], frozen(np.array([2])), out=target)
            case 5:
                kp.multiply(kp.tanh(x[0]), 2, out=self.captured)
            case 6:
                kp.copy(kp.tanh(x[0, 0]), out=self.captured[0])

    def maybe_write(self):
        if self.rng.random() < 0.2:
            self.write()

    def run(self):
        steps = [self.unary, self.choice, self.widened, self.convolution, self.norm, self.joined]
        steps += [self.attention, self.heads, *[self.binary] * 5, *[self.product] * 3]
        for _ in range(self.rng.integers(2, 12)):
            self.values.append(self.pick(steps)())
            self.maybe_write()
        return self.values[-1], self.pick(self.values)


def check(seed, varying):
    captured, mirror = normal(WIDTH, WIDTH), normal(WIDTH, WIDTH)
    fast = jit(lambda *xs: Program(seed, xs, captured).run(), varying=varying)
    for rows in (3, 2, 1) if varying else (2, 2):
        ours, theirs = ([normal(rows, WIDTH, WIDTH, seed=at) for at in range(3)] for _ in range(2))
        found = *fast(*ours), *ours, captured
        wanted = *Program(seed, theirs, mirror).run(), *theirs, mirror
        for one, other in zip(found, wanted, strict=True):
            assert one.dtype == other.dtype
            np.testing.assert_allclose(
                one, other, atol=1e-4 * max(1, abs(other).max()), err_msg=f"seed {seed}"
            )
        captured[...] = mirror[...] = normal(WIDTH, WIDTH, seed=rows)


@pytest.mark.parametrize("varying", [None, {"xs": {0: "rows"}}], ids=["fixed", "symbolic"])
def test_optimized_programs_give_what_direct_calls_give(search, varying):
    with kp.using("fallback"):
        search(lambda seed: check(seed, varying), 40)


@pytest.mark.slow
def test_so_do_they_with_compiled_kernels(search):
    search(lambda seed: check(1000 + seed, None), 100)
