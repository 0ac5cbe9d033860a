"""The last step of every product."""

from typing import Any, NamedTuple

import triton.language as tl

from kernport_gpu.kernels.common import (
    Const,
    Rows,
    Tensor,
    Tuple,
    fetch,
    jit,
    locate,
    own_tile,
    put,
)
from kernport_gpu.kernels.formulas import evaluate
from kernport_gpu.launching import Strided


class Product(NamedTuple):
    """For each entry of a batch, (rows, inner) times the transpose of (columns, inner)."""

    batch: Any
    rows: Any
    columns: Any
    inner: Any


class Ending(NamedTuple):
    """`out = activation(alpha * product + bias) + beta * addend`, less the parts that are None."""

    out: Any
    addend: Any = None
    bias: Any = None
    activation: Any = None
    constants: Any = None  # The activation's.
    alpha: Any = None
    beta: Any = None


@jit
def element(x: Strided, batch: Tuple, entry: Tensor, row: Tensor, column: Tensor) -> Tensor:
    return locate(x, batch, entry) + row * x.strides[-2] + column * x.strides[-1]


@jit
def finish(
    total: Tensor, ending: Ending, product: Product, entry: Tensor, row: Tensor, column: Tensor
) -> None:
    inside = (row < product.rows) & (column < product.columns)
    if ending.alpha is not None:
        total *= ending.alpha
    if ending.bias is not None:
        bias = ending.bias.start + column * ending.bias.strides[0]
        total += fetch(bias, column < product.columns)
    if ending.activation is not None:
        total = evaluate(ending.activation, ending.constants, (total,))
    if ending.addend is not None:
        addend = fetch(element(ending.addend, product.batch, entry, row, column), inside)
        total += addend if ending.beta is None else ending.beta * addend
    put(element(ending.out, product.batch, entry, row, column), total, inside)


@jit
def combine_kernel(
    partial: Strided, parts: Tensor, ending: Ending, product: Product, height: Const, span: Const
) -> None:
    """Finish a single product whose inner axis was shared out among programs."""
    row, column, inside = own_tile(Rows(None, product.rows, product.columns), height, span)
    total = tl.zeros((height, span), tl.float32)
    for part in range(parts):
        total += fetch(element(partial, (parts,), part, row, column), inside)
    finish(total, ending, product, 0, row, column)
