"""A graph as text: a line for each call, with its backend and its label."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import kernport as kp
from kernport.routing import current_route
from kernport.views import View, dense_strides
from kernport_graph.graph import Buffer, Graph, Tensor, node_of
from kernport_graph.sizes import Examples, formula, same

_COMMENT_COLUMN = 60
_LONGEST_FORMULA = 200


def describe(graph: Graph) -> str:
    return "\n".join(_Printer().lines("graph", graph))


class _Printer:
    def __init__(self) -> None:
        self._first: dict[Buffer, tuple[str, Tensor]] = {}

    def lines(self, title: str, graph: Graph, indent: str = "") -> Iterator[str]:
        parameters = [self._value(x) for x in graph.inputs if x.storage not in self._first]
        yield f"{indent}{title}({', '.join(parameters)}):"
        indent += "    "
        for call in graph.calls:
            yield self._line(call, indent)
            for name, body in node.bodies if (node := node_of(call)) else ():
                yield from self.lines(name, body, indent + "    ")
        yield f"{indent}return {', '.join(map(self._value, graph.outputs))}".rstrip()

    def _line(self, call: kp.Call, indent: str) -> str:
        driven = node_of(call) is not None
        arguments = list(call.arguments[driven:])
        while arguments and arguments[-1] is None:
            arguments.pop()
        given = ", ".join(map(self._value, arguments))
        results = ", ".join(
            map(self._value, call.out if isinstance(call.out, tuple) else [call.out])
        )
        text = f"{indent}{results}{' = ' * bool(results)}{call.operation}({given})"
        backend = "python" if driven else backend_of(call).name
        return f"{text:{_COMMENT_COLUMN}}  # {backend}  {call.label}".rstrip()

    def _value(self, value: Any) -> str:
        if isinstance(value, kp.Expression):
            return _formula(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, kp.Weights):
            return f"{value.format}{list(value.shape)}"
        if isinstance(value, np.ndarray) and not value.ndim and not value.dtype.hasobject:
            return str(value)
        return _type(value) if isinstance(value, np.ndarray | View) else formula(value)

    def _tensor(self, tensor: Tensor) -> str:
        """Its buffer's name, with its type the first time and wherever it is another view."""
        if tensor.storage not in self._first:
            name = f"{'sized' if tensor.storage.source else 't'}{len(self._first)}"
            self._first[tensor.storage] = name, tensor
            return f"{name}: {_type(tensor)}"
        name, first = self._first[tensor.storage]
        layouts = [(x.shape, x.strides, x.offset) for x in (tensor, first)]
        if same(*layouts):
            return name
        dense = same(layouts[0][1:], (dense_strides(tensor.shape, tensor.dtype.itemsize), 0))
        return f"{name}.{'reshape' if dense else 'view'}{_shape(tensor)}"


def _formula(expression: kp.Expression) -> str:
    """Nested, unless repeating its shared terms would make it long."""

    def applied(name: str, *operands: str) -> str:
        return f"{name}({', '.join(operands)})"[:_LONGEST_FORMULA]

    text = expression.evaluate([f"x{index}" for index in range(expression.arity)], repr, applied)
    return text if len(text) < _LONGEST_FORMULA else repr(expression)


def _type(array: kp.Array) -> str:
    return f"{array.dtype}{_shape(array)}"


def _shape(array: kp.Array) -> str:
    return f"[{', '.join(map(formula, array.shape))}]"


def backend_of(call: kp.Call) -> kp.Backend:
    """The one that takes it on the host, at the sizes with which it was traced."""
    sizes = Examples()

    def sample(value: Any) -> Any:
        if isinstance(value, Tensor):
            return np.broadcast_to(np.empty((), value.dtype), sizes.all(value.shape))
        return sizes.of(value)

    arguments, shape = tuple(map(sample, call.arguments)), sizes.all(call.shape)
    concrete = call._replace(arguments=arguments, shape=shape, out=sample(call.out))
    return current_route().choose(concrete)
