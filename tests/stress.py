"""Threads that mix calls, graphs, ONNX runs and generation, checked against one thread alone.

python -m tests.stress --seconds 120 [--new-shapes]
"""

import argparse
import gc
import hashlib
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import psutil

import kernport as kp
from kernport_graph import cond, jit
from kernport_llm import Model
from tests.helpers import normal
from tests.plugins.llm.tiny import Tiny
from tests.plugins.onnx.written import session

THREADS, WIDTH, FIXED_SHAPES, SAMPLE, READINGS = 8, 64, 12, 64, 8
ENCODER = """
encoder (float[batch, length, 64] x) => (float[batch, length, 64] y, float[batch, 64] mean) {
    queries = MatMul(x, w)
    keys = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(queries, keys)
    shares = Softmax(scores)
    mixed = MatMul(shares, x)
    sum = Add(mixed, x)
    y = LayerNormalization(sum, scale)
    mean = ReduceMean<keepdims = 0>(y, axes)
}"""


class Jobs:
    """Everything here is shared between the threads, and starts cold."""

    def __init__(self, model_path):
        matrix = normal(WIDTH, WIDTH) / 8
        self.w = w = kp.quantize(matrix, "q4_0")
        self.model = Model.load(model_path)
        self.session = session(ENCODER, w=matrix, scale=normal(WIDTH), axes=np.array([1]))

        def layer(x):
            y = kp.silu(kp.linear(kp.rms_norm(x), w)) + x
            return cond(y[0, 0, 0] > 0, lambda z: kp.softmax(z), lambda z: z * 2, y)

        self.varying = jit(layer, varying={"x": {0: "batch", 1: "length"}})
        self.static = jit(lambda x: kp.softmax(kp.linear(x, w) * x))

    def calls(self, x):
        heads = x[:, None]
        return kp.linear(x, self.w), kp.attention(heads, heads, heads, causal=True), kp.exp(x)

    def passing_weights(self, x):
        """They die at once, and the next take their address. The third call is a shortcut."""
        w = kp.quantize(x[0], "f16")
        return [kp.linear(x[0, :1], w) for _ in range(3)]

    def graphs(self, x):
        return self.varying(x), self.static(x)

    def onnx(self, x):
        return self.session.run(None, {"x": x})

    def generation(self, x):
        prompt = (np.abs(x[0, :, 0]) * 50).astype(int)
        return [np.array([*self.model.generate_ids(prompt, max_tokens=6, temperature=0)])]

    KINDS = calls, passing_weights, graphs, onnx, generation

    def digest(self, number):
        shape, kind = divmod(number, len(self.KINDS))
        batch, length = divmod(shape * 389 % (16 * 256), 256)  # Large and small come mixed.
        x = normal(batch + 1, length + 1, WIDTH)
        results = self.KINDS[kind](self, x)
        return hashlib.sha256(b"".join(each.tobytes() for each in results)).digest()


def stress(seconds, new_shapes):
    """The jobs that were done, the numbers of the wrong ones, and the memory along the way."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Tiny().write_gguf(Path(folder, "tiny.gguf"))
        jobs, numbers, seen, memory = Jobs(path), count(), {}, []
        fixed = FIXED_SHAPES * len(Jobs.KINDS)

        def work(seed, until):
            choices = random.Random(seed)
            while time.monotonic() < until:
                number = next(numbers)
                if not new_shapes:
                    number = choices.randrange(fixed)
                digest = jobs.digest(number)
                if not new_shapes or number < SAMPLE or number % 31 == 0:
                    seen.setdefault(number, set()).add(digest)

        kp.set_threads(3)
        with ThreadPoolExecutor(THREADS) as pool:
            for number, digest in enumerate(pool.map(jobs.digest, range(fixed))):
                seen[number] = {digest}  # This compiles, which the seconds should not count.
            for reading in range(READINGS):
                seeds = range(reading * THREADS, (reading + 1) * THREADS)
                [*pool.map(work, seeds, [time.monotonic() + seconds / READINGS] * THREADS)]
                gc.collect()
                memory.append((psutil.Process().memory_info().rss >> 20, sys.getallocatedblocks()))

        kp.set_threads(1)
        alone = Jobs(path)
        wrong = [number for number in sorted(seen) if seen[number] != {alone.digest(number)}]
        return next(numbers), wrong, memory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--new-shapes", action="store_true", help="a new shape for every job")
    done, wrong, memory = stress(**vars(parser.parse_args()))
    print("jobs:", done)
    print("wrong:", wrong)
    print("resident MiB:", *(resident for resident, _ in memory))
    print("Python objects:", *(blocks for _, blocks in memory))
    sys.exit(bool(wrong))
