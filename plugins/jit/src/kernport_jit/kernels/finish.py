"""What happens to a product on its way to memory: scaling, bias, activation, residual."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import IDENTITY, elementwise
from kernport_jit.kernels.formulas import Formula
from kernport_jit.kernels.reductions import reduce
from kernport_jit.runtime.batch import Batch


class Finish(NamedTuple):
    """`out = expression(product, *operands)`."""

    out: kp.Array
    expression: kp.Expression = IDENTITY
    operands: tuple[kp.Array, ...] = ()

    def add(self, addend: kp.Array | None, factor: float = 1) -> "Finish":
        if addend is None:
            return self
        term = Finish(
            self.out, kp.Expression.input(len(self.operands) + 1), (*self.operands, addend)
        )
        term = term.scale(factor)
        return term._replace(expression=self.expression + term.expression)

    def scale(self, factor: Any) -> "Finish":
        if not isinstance(factor, np.ndarray):
            return self if factor == 1 else self.scale(np.array(factor, np.float32))
        scaled = self.expression * kp.Expression.input(len(self.operands) + 1)
        return Finish(self.out, scaled, (*self.operands, factor))

    def activate(self, activation: kp.Expression | None) -> "Finish":
        return self if activation is None else self._replace(expression=activation(self.expression))

    def view(self, change: Callable[[kp.Array], kp.Array]) -> "Finish":
        """The same for a view of the result. `change` must never need a copy."""
        operands = (change(np.broadcast_to(each, self.out.shape)) for each in self.operands)
        return Finish(change(self.out), self.expression, tuple(operands))

    def apply(self, batch: Batch, product: kp.Array) -> None:
        """As a pass of its own."""
        elementwise(batch, self.expression, product, *self.operands, self.out)

    def parts(self, batch: Batch, count: int) -> Iterator["Finish"]:
        """Where to put each of so many products. Once all are launched, their sum is finished."""
        if count == 1:
            yield self
            return
        products, total = (batch.temporary((n, *self.out.shape), np.float32) for n in (count, 1))
        for product in products:
            with batch.scope():
                yield Finish(product)
        reduce(batch, "sum", products, 0, None, total)
        self.apply(batch, total[0])

    def launch(
        self, batch: Batch, kernel: Kernel, tasks: int, cost: float, *arguments: Any
    ) -> None:
        """Launch a kernel whose last parameters are a `Formula` and its arrays."""
        arrays = [*map(np.atleast_1d, self.operands), self.out]
        formula = Formula.of(self.expression, arrays)
        if batch.fuses(formula, self.out):
            batch.launch(kernel, tasks, cost, *arguments, formula, *arrays)
        else:
            product = batch.temporary(self.out.shape, np.float32)
            Finish(product).launch(batch, kernel, tasks, cost, *arguments)
            self.apply(batch, product)
