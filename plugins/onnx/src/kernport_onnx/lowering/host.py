"""For operators that are no arithmetic on whole arrays, and so run in NumPy between the kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

import kernport as kp
from kernport_graph import host_call
from kernport_onnx.nodes import Node
from kernport_onnx.values import as_data


def in_numpy(node: Node, function: Callable[..., Any], *inputs: Any, returns: Any = None) -> Any:
    """`function(*inputs)` in each run. `returns` is as for `host_call`."""

    def call(*arrays: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                return function(*arrays)
        except kp.KernportError:
            raise
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise kp.InvalidArgument(f"its inputs or attributes are invalid: {error}") from error

    return host_call(call, *map(as_data, inputs), name=node.operator, returns=returns)
