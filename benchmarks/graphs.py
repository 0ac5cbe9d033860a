"""What `@jit` gains on a long elementwise chain, and what a call and a new length cost.

python benchmarks/graphs.py
"""

from itertools import count
from timeit import Timer

import numpy as np
from tabulate import tabulate

import kernport as kp
from kernport_graph import jit, while_loop

rng = np.random.default_rng(0)
WEIGHTS = kp.quantize(rng.standard_normal((64, 64)) / 8, "f32")


def chain(x, y):
    return np.maximum((x * y + 1) * 0.5 - x, 0)


def decode(x, past):
    """Layers so narrow that nearly all the time is Python's."""
    present = []
    for keys in past:
        new = kp.linear(kp.rms_norm(x), WEIGHTS).reshape(1, 1, 4, 16).swapaxes(1, 2)
        present.append(keys := kp.concat([keys, new], 2))
        x = kp.linear(kp.attention(new, keys, keys).reshape(x.shape), WEIGHTS, residual=x)
    return x, present


def seconds(function, number):
    function(), function(), function()
    return min(Timer(function).repeat(5, number)) / number


def main():
    x, y = rng.standard_normal((2, 10_000_000), np.float32)
    fused, small, token = jit(chain), x[:8], x[:64].reshape(1, 1, 64)
    step = jit(decode, varying={"past": {2: "length"}})
    loop = jit(lambda x: while_loop(lambda s: s[0] < 1000, lambda s: (s[0] + 1, -s[1]), (0, x)))
    lengths = count(2)

    def step_at(length):
        return step(token, [x[: 64 * length].reshape(1, 4, length, 16)] * 6)

    rows = {
        "five operations on 10 million floats, NumPy": seconds(lambda: chain(x, y), 2),
        "the same, jitted": seconds(lambda: fused(x, y), 2),
        "the same, on 8 floats": seconds(lambda: fused(small, small), 1000),
        "six layers, a new length each call": seconds(lambda: step_at(next(lengths)), 20),
        "six layers, one length": seconds(lambda: step_at(50), 20),
        "a turn of a loop": seconds(lambda: loop(small), 1) / 1000,
    }
    print(tabulate([(name, time * 1e6) for name, time in rows.items()], ["", "µs"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
