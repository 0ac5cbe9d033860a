"""Checks and times the GPU backend against its targets, which are set for an H100 or H200.

python benchmarks/gpu.py

The peers need a PyTorch built for the GPU. The status is 0 only if every target is met.
"""

import os
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from timeit import repeat

import click
import numpy as np
from random_model import SHAPES, Shape, random_blocks, write

import kernport as kp
from kernport.conformance import CASES, check_case
from kernport.routing import find_backend
from kernport_gpu.timing import copy_bandwidth, seconds_each
from kernport_llm import Model

rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Sizes:
    every_case: int = 1
    matrix: tuple[int, int] = 14336, 4096
    rotated_bytes: int = 500_000_000  # Ten times the cache.
    copied_bytes: int = 1 << 28
    gemm: int = 4096
    gemms: int = 20
    model: Shape = SHAPES["llama"]
    tokens: int = 128


REHEARSAL = Sizes(50, (16, 64), 1000, 1024, 64, 1, Shape("llama", 1, 32, 32, 2, 1, 16, 32, True), 5)


@dataclass
class Result:
    """A value of None was not measured. One with no target is only reported."""

    what: str
    value: float | None
    least: float | None = None
    most: float | None = None

    @property
    def verdict(self):
        if self.least is None and self.most is None:
            return ""
        if self.value is None:
            return "NOT MEASURED"
        met = self.value <= self.most if self.least is None else self.value >= self.least
        return "met" if met else "MISSED"

    def __str__(self):
        value = "" if self.value is None else f"{self.value:.4g}"
        limits = (">=", self.least), ("<=", self.most)
        target = "".join(f"{sign} {limit:g}" for sign, limit in limits if limit is not None)
        return f"{self.what:<52}{value:>10}  {target:<10}{self.verdict}".rstrip()


def nmse(found, wanted):
    found, wanted = (np.asarray(x).astype(np.float64) for x in (found, wanted))
    return np.square(found - wanted).sum() / np.square(wanted).sum()


def gpu_torch():
    if find_spec("torch"):
        import torch

        return torch if torch.cuda.is_available() else None
    return None


def torch_seconds_each(torch, calls):
    """As `seconds_each` does it: in a graph, and the best of several rounds."""
    graph = torch.cuda.CUDAGraph()
    calls[0]()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    rounds = repeat(lambda: (graph.replay(), torch.cuda.synchronize()), number=1, repeat=7)
    return min(rounds) / len(calls)


def outcome_of(number):
    return CASES[number].name, *check_case(find_backend("gpu"), CASES[number])


def conformance(jobs, _, sizes):
    """Nearly all of its time goes to compiling, which several processes share."""
    numbers = range(0, len(CASES), sizes.every_case)
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        outcomes = list((pool.map if jobs > 1 else map)(outcome_of, numbers))
    for name, status, detail in outcomes:
        if status == "failed":
            print(f"{name}: {detail}")
    counts = Counter(status for _, status, _ in outcomes)
    yield Result("conformance: cases passed", counts["passed"], least=1)
    yield Result("conformance: cases left to the host", counts["skipped"])
    yield Result("conformance: cases failed", counts["failed"], most=0)


def matvec(gpu, sizes):
    rows, columns = sizes.matrix
    data = random_blocks(rng, rows * columns // 32).tobytes()
    count = -(-sizes.rotated_bytes // len(data))
    matrices = [kp.Weights("q4_0", sizes.matrix, data) for _ in range(count)]  # Each is uploaded.
    vector = rng.standard_normal((1, columns), np.float32)
    x, out = kp.to_device(vector, "gpu"), gpu.device.empty((1, rows), np.float32)
    seconds = seconds_each(gpu, [partial(gpu.linear, x, w, out=out) for w in matrices] * 8)
    copied = copy_bandwidth(gpu, sizes.copied_bytes)
    wanted = vector @ kp.dequantize(matrices[0]).T
    yield Result("Q4_0 matvec: NMSE", nmse(out, wanted), most=1e-4)
    yield Result("Q4_0 matvec: microseconds", seconds * 1e6)
    yield Result("copy: GB/s", copied / 1e9)
    yield Result("Q4_0 matvec: share of the copy bandwidth", len(data) / seconds / copied, 0.7)

    ratio = None
    if torch := gpu_torch():
        new = partial(torch.randn, dtype=torch.float16, device="cuda")
        count = -(-sizes.rotated_bytes // (2 * rows * columns))
        linear = partial(torch.nn.functional.linear, new(1, columns))
        calls = [partial(linear, new(rows, columns)) for _ in range(count)]
        ratio = torch_seconds_each(torch, calls * 8) / seconds
    yield Result("Q4_0 matvec: times PyTorch's float16", ratio, least=2.5)


def gemm(gpu, sizes):
    operands = rng.standard_normal((2, sizes.gemm, sizes.gemm), np.float32).astype(np.float16)
    a, b = kp.to_device(operands, "gpu")
    out = gpu.device.empty(a.shape, np.float16)
    seconds = seconds_each(gpu, [partial(gpu.gemm, a, b, None, 1, 0, out)] * sizes.gemms)
    yield Result("float16 gemm: NMSE", nmse(out, np.matmul(*operands.astype("f4"))), most=1e-6)
    yield Result("float16 gemm: TFLOP/s", 2 * sizes.gemm**3 / seconds / 1e12)

    share = None
    if torch := gpu_torch():
        call = partial(torch.matmul, *torch.from_numpy(operands).cuda())
        share = torch_seconds_each(torch, [call] * sizes.gemms) / seconds
    yield Result("float16 gemm: share of cuBLAS, through PyTorch", share, least=0.85)


def decode(gpu, sizes):
    with TemporaryDirectory() as folder:
        write(sizes.model, path := Path(folder, "model.gguf"))
        model, prompt = Model.load(path), [1, 2, 3, 4, 5]
        yield Result("model: placed on the GPU unasked", model.device is gpu.device, least=1)
        with kp.using("fallback"):
            wanted = Model.load(path, device="cpu").logits(prompt)
        yield Result("model: NMSE of the logits", nmse(model.logits(prompt), wanted), most=1e-3)

        def rate():
            options = {"max_tokens": sizes.tokens + 1, "temperature": 0, "ignore_eos": True}
            next(tokens := model.generate_ids(prompt, **options))
            start = perf_counter()
            return len(list(tokens)) / (perf_counter() - start)

        best = max(rate() for _ in range(3))
        yield Result("model: Q4_0 decode, tokens a second", best, least=1000)


def sharing(gpu, _):
    values = rng.standard_normal((4, 8), np.float32)
    libraries = [("PyTorch", gpu_torch()), ("CuPy", find_spec("cupy") and import_module("cupy"))]
    for name, library in filter(lambda pair: pair[1], libraries):
        theirs = library.from_dlpack(ours := kp.to_device(values, "gpu"))
        theirs += 1
        error = nmse(kp.add(theirs, ours), 2 * (values + 1))
        yield Result(f"DLPack to {name} and back: NMSE", error, most=1e-10)
    try:
        gpu.device.allocate(1 << 45)
    except MemoryError:
        error = nmse(-kp.to_device(values, "gpu"), -values)
        yield Result("after running out of memory: NMSE", error, most=0)


@click.command(help=__doc__)
@click.option(
    "--jobs", default=min(os.cpu_count(), 12), help="Processes for the conformance suite."
)
@click.option("--rehearse", is_flag=True, help="Take tiny sizes, whose timings mean nothing.")
def main(jobs, rehearse):
    sizes = REHEARSAL if rehearse else Sizes()
    try:
        gpu = find_backend("gpu")
        gpu.device.allocate(1)
    except kp.KernportError as error:
        sys.exit(str(error))
    print(gpu.details)
    verdicts = set()
    for part in matvec, gemm, decode, sharing, partial(conformance, jobs):
        try:
            for result in part(gpu, sizes):
                print(result, flush=True)
                verdicts.add(result.verdict)
        except Exception:  # The other parts still have something to tell.
            traceback.print_exc()
            verdicts.add("raised")
    sys.exit(not verdicts <= {"", "met"})


if __name__ == "__main__":
    main()
