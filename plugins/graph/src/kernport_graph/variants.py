"""A finished trace, and the choice among several by their guards."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import kernport as kp
from kernport.devices import common_device
from kernport.dispatch import contained
from kernport_graph.binding import match
from kernport_graph.graph import Buffer, Misfit, Tensor
from kernport_graph.passes import Constants, optimize
from kernport_graph.segments import runner_for
from kernport_graph.sizes import Scope, Values, hashing_by_form
from kernport_graph.tracing import Tracer

#: For each array, its axes that may vary and their names.
Axes: TypeAlias = Sequence[Mapping[int, str]]


class Variant:
    """A function's optimized graph, for all arguments whose sizes pass its guards."""

    @contained
    def __init__(
        self,
        function: Callable[..., Any],
        structure: Hashable,
        like: Sequence[kp.Array],
        varying: Axes,
        examples: Sequence[kp.Array] | None,
        origin: Tracer | Constants,
    ) -> None:
        """`origin` is the trace round it, or else what the function's other traces have folded."""
        self.scope = Scope()
        self.parameters = _tensors(like, varying, self.scope)
        tracer = Tracer(self.parameters, examples, origin)
        self.result = tracer.trace(function, structure)
        #: Tensors of the parent, which follow the parameters among the graph's inputs.
        self.captured = tracer.graph.inputs[len(self.parameters) :]
        written = tracer.graph.written()
        #: The places of the parameters that it writes to.
        self.written = [at for at, x in enumerate(self.parameters) if x.storage in written]
        self.results = tracer.graph.outputs
        improve = partial(optimize, constants=tracer.constants, device=common_device(like))
        with hashing_by_form():
            self.runner = runner_for(tracer.graph, improve)
        self.graph = self.runner.graph
        for scope in (self.scope, *tracer.scopes):
            scope.sealed = True

    def fit(self, arrays: Sequence[kp.Array], outer: Values) -> Values | None:
        """The values of its symbols, if it is right for these arguments."""
        sizes = type(outer)(outer)
        return sizes if match(self.parameters, arrays, self.scope, sizes) else None


def run_any(
    variants: list[Variant],
    arrays: Sequence[kp.Array],
    outer: Values,
    captured: Mapping[Buffer, kp.Array] = {},
) -> tuple[Variant, list[kp.Array], Values]:
    """Run the first variant that is right for the arguments, and try it first next time."""
    for variant in (tried := variants[:]):
        if (sizes := variant.fit(arrays, outer)) is None:
            continue
        inputs = [
            *arrays,
            *(captured[x.storage].reshape(sizes.all(x.shape)) for x in variant.captured),
        ]
        try:
            outputs = variant.runner.run(inputs, sizes)
        except Misfit:
            continue
        if variant is not tried[0]:
            variants[:] = [variant, *(other for other in variants if other is not variant)]
        return variant, outputs, sizes
    raise Misfit


def _tensors(like: Sequence[kp.Array], varying: Axes, scope: Scope) -> list[Tensor]:
    """Axes of one name share a symbol, as long as they have one size."""
    named: dict[str, dict[int, Any]] = {}

    def symbol(name: str, size: int) -> Any:
        if size not in (known := named.setdefault(name, {})):
            known[size] = scope.new(name + "'" * len(known), size)
        return known[size]

    def tensor(array: kp.Array, axes: Mapping[int, str]) -> Tensor:
        shape = list(array.shape)
        for axis, name in axes.items():
            if not -array.ndim <= axis < array.ndim:
                raise kp.ShapeError(f"{name} is axis {axis}, which shape {array.shape} lacks")
            shape[axis] = symbol(name, array.shape[axis])
        return Tensor.new(tuple(shape), array.dtype)

    return [tensor(array, axes) for array, axes in zip(like, varying, strict=True)]
