"""Every operation beside NumPy and PyTorch, called from Python and allocating its result.

python benchmarks/operations.py [--sweep] [PATTERN]

Without --sweep it times the headline sizes. Unset OPENBLAS_CORETYPE first. To compare on a lower
tier, set KERNPORT_MAX_ISA and cap the peers alike, with NPY_DISABLE_CPU_FEATURES,
ATEN_CPU_CAPABILITY, ONEDNN_MAX_CPU_ISA and MKL_ENABLE_INSTRUCTIONS.
"""

import re
import time
from statistics import geometric_mean
from timeit import Timer

import click
import ml_dtypes
import numpy as np
import torch
from tabulate import tabulate
from threadpoolctl import threadpool_limits
from torch.nn import functional as f

import kernport as kp

rng = np.random.default_rng(0)


def numpy_softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def torch_rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def torch_attention(q, k, v):
    return f.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def same(name, **options):
    """A function that the three libraries call alike."""
    functions = (getattr(library, name, None) for library in (kp, np, torch))
    return tuple(
        each and (lambda *xs, call=each: call(*xs, **options)) if options else each
        for each in functions
    )


def convolution(**options):
    return lambda x, w: kp.conv2d(x, w, **options), None, lambda x, w: f.conv2d(x, w, **options)


#: Ours, NumPy's and PyTorch's. Those of one array, then of two alike, then the rest.
UNARY = {
    **{
        name: same(name)
        for name in [
            "abs",
            "sqrt",
            "reciprocal",
            "exp",
            "log",
            "sin",
            "cos",
            "tanh",
            "sum",
            "mean",
            "max",
            "argmax",
        ]
    },
    **{name: same(name) for name in ["rsqrt", "erf", "sigmoid", "relu"]},
    **{
        name: (getattr(kp, name), None, getattr(f, name))
        for name in ["softplus", "silu", "gelu", "leaky_relu"]
    },
    "gelu tanh": (lambda x: kp.gelu(x, "tanh"), None, lambda x: f.gelu(x, approximate="tanh")),
    "pow": (lambda x: kp.pow(x, 1.7), lambda x: x**1.7, lambda x: x**1.7),
    "clamp": (
        lambda x: kp.clamp(x, 0.2, 0.8),
        lambda x: x.clip(0.2, 0.8),
        lambda x: x.clamp(0.2, 0.8),
    ),
    "cast": (lambda x: kp.cast(x, np.float16), lambda x: x.astype(np.float16), torch.Tensor.half),
    "copy": (kp.copy, np.ndarray.copy, torch.clone),
    "transpose": (kp.transpose, lambda x: x.T.copy(), lambda x: x.T.contiguous()),
    "sum rows": same("sum", axis=1),
    "sum columns": same("sum", axis=0),
    "max columns": (*same("max", axis=0)[:2], lambda x: x.amax(0)),
    "argmax rows": same("argmax", axis=1),
    "top_k": (lambda x: kp.top_k(x, 10), None, lambda x: x.topk(10)),
    "softmax": (kp.softmax, numpy_softmax, lambda x: x.softmax(-1)),
    "softmax columns": (lambda x: kp.softmax(x, 0), None, lambda x: x.softmax(0)),
    "log_softmax": (kp.log_softmax, None, lambda x: x.log_softmax(-1)),
    "l2_norm": (kp.l2_norm, None, f.normalize),
}
BINARY = {
    **{name: same(name) for name in ["add", "divide", "maximum", "less"]},
    "swiglu": (kp.swiglu, lambda g, u: g / (1 + np.exp(-g)) * u, lambda g, u: f.silu(g) * u),
    "axpy": (
        lambda x, y: kp.axpy(2.0, x, y),
        lambda x, y: 2 * x + y,
        lambda x, y: y.add(x, alpha=2),
    ),
    "concat": (
        lambda *xs: kp.concat(xs, 1),
        lambda *xs: np.concat(xs, 1),
        lambda *xs: torch.cat(xs, 1),
    ),
}
OTHERS = {
    "add row": same("add"),
    "where": same("where"),
    "rms_norm": (
        kp.rms_norm,
        lambda x, w: x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * w,
        lambda x, w: f.rms_norm(x, w.shape, w, 1e-5),
    ),
    "layer_norm": (kp.layer_norm, None, lambda x, w, b: f.layer_norm(x, w.shape, w, b)),
    "dot": same("dot"),
    "nrm2": (kp.nrm2, np.linalg.norm, torch.linalg.norm),
    "asum": (kp.asum, lambda x: abs(x).sum(), lambda x: x.norm(1)),
    "iamax": (kp.iamax, lambda x: abs(x).argmax(), lambda x: x.abs().argmax()),
    "gemv": (kp.gemv, np.matmul, torch.mv),
    "gemv transposed": (lambda a, x: kp.gemv(a.T, x), lambda a, x: a.T @ x, lambda a, x: a.T @ x),
    "ger": (kp.ger, np.outer, torch.outer),
    "gemm": (kp.gemm, np.matmul, torch.matmul),
    "gemm int8": (kp.gemm, None, torch._int_mm),
    "linear": (kp.linear, lambda x, w: x @ w.T, f.linear),
    "linear narrow": (kp.linear, None, f.linear),
    "gather_rows": (kp.gather_rows, lambda x, i: x.take(i, 0), lambda x, i: x.index_select(0, i)),
    "rope": (kp.rope, None, torch_rope),
    "attention": (lambda q, k, v: kp.attention(q, k, v, True), None, torch_attention),
    "conv": convolution(padding=1),
    "conv stride 2": convolution(padding=1, stride=2),
    "conv 1x1": convolution(),
    "depthwise": (
        lambda x, w: kp.conv2d(x, w, padding=1, groups=len(w)),
        None,
        lambda x, w: f.conv2d(x, w, padding=1, groups=len(w)),
    ),
    "conv1d": (kp.conv1d, None, f.conv1d),
    "max_pool": (lambda x: kp.max_pool2d(x, 3, 2, 1), None, lambda x: f.max_pool2d(x, 3, 2, 1)),
    "avg_pool": (lambda x: kp.avg_pool2d(x, 2), None, lambda x: f.avg_pool2d(x, 2)),
}


def values(*shape, dtype=np.float32):
    return (rng.random(shape, np.float32) * 2 + 0.01).astype(dtype)


def headline():
    yield "rms_norm", values(1, 576), values(576)
    yield "rms_norm", values(512, 2048), values(2048)
    yield "softmax", values(512, 2048)
    yield "swiglu", values(512, 2048), values(512, 2048)
    yield from (("gemm", values(n, n), values(n, n)) for n in (2048, 64))
    yield "linear", values(8, 4096), values(4096, 4096)
    for dtype in np.float16, ml_dtypes.bfloat16:
        yield "linear narrow", values(256, 2048, dtype=dtype), values(2048, 2048, dtype=dtype)
    yield "attention", values(1, 32, 2048, 64), values(1, 8, 2048, 64), values(1, 8, 2048, 64)
    yield "conv", values(1, 128, 56, 56), values(128, 128, 3, 3)


def sweep():
    for rows, width in (1, 211), (37, 1003), (601, 1531), (4099, 4513):
        x, y, row, column = values(rows, width), values(rows, width), values(width), values(rows)
        yield from ((name, x) for name in UNARY)
        yield from ((name, x, y) for name in BINARY)
        yield from ((name, x, row) for name in ("add row", "rms_norm", "gemv"))
        yield from ((name, x.ravel()) for name in ("nrm2", "asum", "iamax"))
        yield from [
            ("where", x > 1, x, y),
            ("layer_norm", x, row, row),
            ("dot", x.ravel(), y.ravel()),
        ]
        yield from [("gemv transposed", x, column), ("ger", column, row)]
        yield "gather_rows", x, rng.integers(rows, size=rows)
    for m, n, k in (
        (1, 53, 47),
        (5, 1201, 907),
        (43, 59, 71),
        (27, 2503, 1901),
        (301, 411, 523),
        (1203, 1409, 1307),
    ):
        yield from [("gemm", values(m, k), values(k, n)), ("linear", values(m, k), values(n, k))]
        yield "gemm int8", values(m, k, dtype=np.int8), values(k, n, dtype=np.int8)
    yield "gemm", values(23, 77, 41), values(23, 41, 91)
    for tokens, keys, width in (1, 61, 80), (1, 5003, 128), (45, 45, 40), (777, 777, 96):
        q, kv = values(1, 12, tokens, width), values(1, 4, keys, width)
        yield from [("attention", q, kv, kv), ("rope", q, *[values(tokens, width // 2)] * 2)]
    for batch, channels, side in (1, 5, 11), (1, 210, 13), (3, 44, 37), (5, 27, 171):
        x = values(batch, channels, side, side)
        yield from (
            (name, x, values(channels + 9, channels, 3, 3)) for name in ("conv", "conv stride 2")
        )
        yield from [
            ("conv 1x1", x, values(3 * channels, channels, 1, 1)),
            ("max_pool", x),
            ("avg_pool", x),
        ]
        yield "depthwise", x, values(channels, 1, 3, 3)
        yield "conv1d", x.reshape(batch, channels, -1), values(channels, channels, 5)


def as_tensor(x):
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def microseconds(function, arguments, pause):
    """The best of several rounds, after the last library's threads have stopped spinning."""
    if function is None:
        return None
    time.sleep(pause)
    timer = Timer("function(*arguments)", globals={"function": function, "arguments": arguments})
    once = min(timer.repeat(3, 1))
    count = max(1, int(0.003 / once))
    return min(once, min(timer.repeat(7 if once < 0.02 else 2, count)) / count) * 1e6


@click.command(help=__doc__)
@click.argument("pattern", default="")
@click.option(
    "--sweep", "sweeping", is_flag=True, help="Odd sizes, from one row to past the cache."
)
@click.option("--threads", default=2, show_default=True)
def main(pattern, sweeping, threads):
    kp.set_threads(threads)
    torch.set_num_threads(threads)
    threadpool_limits(threads)
    table = []
    for name, *arrays in sweep() if sweeping else headline():
        if re.search(pattern, name):
            ours, numpy, pytorch = (UNARY | BINARY | OTHERS)[name]
            after_blas = 0.15 if re.match("gem|linear|dot|nrm2", name) else 0
            times = [
                microseconds(ours, arrays, 0.02),
                microseconds(numpy, arrays, 0),
                microseconds(pytorch, [*map(as_tensor, arrays)], after_blas),
            ]
            sizes = " ".join("x".join(map(str, x.shape)) for x in arrays[:2])
            table.append([name, sizes, *times, min(filter(None, times[1:])) / times[0]])
    behind = [row for row in table if row[-1] < 1 and row[2] * (1 - row[-1]) > 3 * (row[2] <= 20)]
    headers = ["Operation", "Shapes", "kernport µs", "NumPy µs", "PyTorch µs", "Ratio"]
    shown = sorted(table, key=lambda row: row[-1]) if sweeping else table
    print(tabulate(shown, headers, "github", floatfmt=["", "", ".1f", ".1f", ".1f", ".2f"]))
    print(
        f"\nGeometric mean of {len(table)} ratios: {geometric_mean(row[-1] for row in table):.2f}"
    )
    print(f"Behind the better peer (by over 3 µs, if 20 µs or less): {len(behind)}")


if __name__ == "__main__":
    main()
