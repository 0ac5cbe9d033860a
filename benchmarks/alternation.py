"""Our products alternating with NumPy's, whose BLAS has a pool of threads of its own.

python benchmarks/alternation.py

A ratio of 1 says that neither pool's idle threads take a core from the other's work.
"""

import time
from statistics import median
from timeit import Timer

import numpy as np
from tabulate import tabulate

import kernport as kp

SHAPES = [(1, 2048), (16, 512), (256, 256), (256, 1024), (1024, 1024)]


def seconds(*calls):
    time.sleep(0.5)  # Until the threads of the last measurement have stopped spinning.
    timer = Timer(lambda: [call() for call in calls])
    number, _ = timer.autorange()
    return median(timer.repeat(5, number)) / number


def compare(rows, width):
    rng = np.random.default_rng(0)
    x, matrix = rng.random((rows, width), np.float32), rng.random((width, width), np.float32)
    w = kp.quantize(matrix, "f32")
    calls = lambda: kp.linear(x, w), lambda: np.matmul(x, matrix)
    calls[0]()  # Compiles and packs.
    ours, theirs, both = *map(seconds, calls), seconds(*calls)
    return rows, width, ours * 1e6, theirs * 1e6, both * 1e6, both / (ours + theirs)


if __name__ == "__main__":
    headers = "rows", "width", "kp.linear, µs", "np.matmul, µs", "alternating, µs", "ratio to sum"
    print(tabulate([compare(*shape) for shape in SHAPES], headers, floatfmt=".2f"))
