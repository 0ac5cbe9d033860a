"""Puts each kind of product in the one form that the kernels take."""

from collections.abc import Sequence
from itertools import groupby

from kernport import Array, Expression, Weights
from kernport.dtypes import FLOAT32
from kernport_gpu.kernels.common import merged
from kernport_gpu.kernels.finish import Ending, Product
from kernport_gpu.kernels.matmul import matmul, operand_type
from kernport_gpu.kernels.matvec import matvec
from kernport_gpu.kernels.normalization import narrowed
from kernport_gpu.kernels.packing import Packed, resident
from kernport_gpu.launching import Queue
from kernport_gpu.steps import formula

#: Up to so many rows, a pass over the weights for each is quicker than the matrix unit.
FEW_ROWS = 3


def gemm(queue: Queue, a: Array, b: Array, c: Array, alpha: float, beta: float, out: Array) -> None:
    addend = None if c is None else c.broadcast_to(out.shape)
    out, addend, x, w = merged([out, addend, a, b.mT], 2)
    ending = Ending(
        out,
        addend,
        alpha=None if alpha == 1 else float(alpha),
        beta=None if beta == 1 or c is None else float(beta),
    )
    product = _product(x, out)
    if product.rows <= FEW_ROWS:
        matvec(queue, x, w, ending, product)
    else:
        matmul(queue, x, w, None, ending, product)


def linear(
    queue: Queue,
    x: Array,
    w: Array | Weights,
    bias: Array,
    activation: Expression | None,
    residual: Array,
    out: Array,
) -> None:
    x, residual, out = _stacks(x, residual, out)
    matrix = resident(queue.device, [w]) if isinstance(w, Weights) else w
    ending = Ending(out, residual, bias)
    if activation is not None:
        steps = formula(activation, FLOAT32, FLOAT32)
        ending = ending._replace(activation=steps, constants=steps.constants or None)
    _linears(queue, x, [(matrix, ending)])


def shared_linear(queue: Queue, x: Array, weights: Sequence[Weights], out: Array) -> None:
    """Neighbours of one format are one matrix on the GPU, and so one launch."""
    (x, rest), jobs = _stacks(x, out), []
    for _, group in groupby(weights, lambda w: w.format):
        matrices = list(group)
        columns = sum(w.shape[0] for w in matrices)
        jobs.append((resident(queue.device, matrices), Ending(rest[..., :columns])))
        rest = rest[..., columns:]
    _linears(queue, x, jobs)


def expert_linear(
    queue: Queue, x: Array, choices: Array, experts: Sequence[Weights], out: Array
) -> None:
    x, choices, out = _stacks(x, choices[..., None], out)
    w = _for_each_entry(resident(queue.device, experts), x)
    matvec(queue, x, w, Ending(out), _product(x, out), choices[..., 0], len(experts))


def _linears(queue: Queue, x: Array, jobs: Sequence[tuple[Array | Packed, Ending]]) -> None:
    """Against 16-bit or packed weights, x is rounded to 16 bits too: once for all of them."""
    forms = {x.dtype: (x, None)}
    for matrix, ending in jobs:
        w, product = _for_each_entry(matrix, x), _product(x, ending.out)
        if product.rows <= FEW_ROWS:
            matvec(queue, x, w, ending, product)
            continue
        if (dtype := operand_type(w)) not in forms:
            forms[dtype] = narrowed(queue, x, dtype) if dtype.itemsize == 2 else (x, None)
        values, factors = forms[dtype]
        matmul(queue, values, w, factors, ending, product)


def _stacks(*arrays: Array) -> list[Array]:
    """Arrays of rows as stacks of matrices, which have as many rows as the strides allow."""
    return merged(merged(arrays, 1), 2)


def _for_each_entry(w: Array | Packed, x: Array) -> Array | Packed:
    return w if isinstance(w, Packed) else w.broadcast_to((*x.shape[:-2], *w.shape))


def _product(x: Array, out: Array) -> Product:
    return Product(out.shape[:-2], out.shape[-2], out.shape[-1], x.shape[-1])
