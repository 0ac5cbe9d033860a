"""If, Loop and Scan. Each subgraph arrives as a function of its inputs."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import kernport as kp
from kernport import Array
from kernport.arguments import as_axis
from kernport.dispatch import intercepted
from kernport.dtypes import FLOAT32, DType
from kernport_graph import Size, Tensor, TensorList, cond, host_call, while_loop
from kernport_onnx.lowering.arrays import along, constant, stack, take
from kernport_onnx.lowering.registry import lowers, need_values
from kernport_onnx.messages import pb
from kernport_onnx.nodes import Block, Node
from kernport_onnx.signature import NodeArg
from kernport_onnx.values import Sizes, as_data, is_numeric

Body: TypeAlias = Callable[..., list[Any]]
_Form: TypeAlias = tuple[tuple[int, ...], DType]

#: An innermost loop of up to so many certain turns is traced turn by turn, and needs no Python.
MOST_UNROLLED = 32

_TRUE = constant(True, bool)


@lowers("If")
def branch(condition: Array, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    if isinstance(condition, np.ndarray):
        return tuple((then_branch if condition.item() else else_branch)())
    return cond(condition, lambda: _across(then_branch()), lambda: _across(else_branch()))  # type: ignore[no-any-return]


class _State(NamedTuple):
    turn: Array
    going: Array
    carried: Sequence[Any]
    gathered: Sequence[Any]


@lowers("Loop", takes="anything")
def loop(
    count: Any = None, going: Any = None, *carried: Any, body: Body, node: Node
) -> tuple[Any, ...]:
    def turn(index: Array, flag: Array, *values: Any) -> list[Any]:
        flag, *results = body(index, flag, *values)
        return [_TRUE if going is None else flag, *results]

    carried, gathered = _repeat(turn, count, _TRUE if going is None else going, carried, node)
    return *carried, *gathered


def _check_scan(node: Node) -> None:
    if node.file.opset == 8:  # The version converter drops its batch axis.
        raise kp.Unsupported("Scan of opset 8 cannot be converted; export for a later opset")


@lowers("Scan", takes="tensors", check=_check_scan)
def scan(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    node: Node,
) -> tuple[Any, ...]:
    carried, scanned = inputs[:-num_scan_inputs], [*inputs[-num_scan_inputs:]]
    for at, axis in enumerate(scan_input_axes):
        scanned[at] = _moved(scanned[at], axis, 0)
    for at in compress(range(len(scanned)), scan_input_directions):
        scanned[at] = scanned[at][::-1]
    if any(x.shape[0] != scanned[0].shape[0] for x in scanned):
        raise kp.ShapeError(f"it scans lengths that differ: {[x.shape[0] for x in scanned]}")

    def turn(index: Array, flag: Array, *values: Any) -> list[Any]:
        return [flag, *body(*values, *(take(x, index, 0) for x in scanned))]

    count = Sizes(np.array(scanned[0].shape[0], object), np.dtype(np.int64))
    finals, gathered = _repeat(turn, count, _TRUE, carried, node)
    for at in compress(range(len(gathered)), scan_output_directions):
        gathered[at] = along(gathered[at], 0, slice(None, None, -1))
    for at, axis in enumerate(scan_output_axes):
        gathered[at] = _moved(gathered[at], 0, axis)
    return *finals, *gathered


def _repeat(
    turn: Body, count: Any, going: Any, carried: Sequence[Any], node: Node
) -> tuple[Any, list[Array]]:
    """Call `turn(index, going, *carried)`, for its `going`, `carried` and parts of the outputs."""
    block: Block = node.attributes["body"]
    outputs = block.proto.output[(node.operator == "Loop") + len(carried) :]
    is_innermost = not any(inner.operator in ("Loop", "Scan") for inner in block.walk())

    # After no turns at all, the body's first trace tells what the parts would have been. If that
    # needs values, only its declaration does.
    forms, is_first = [*map(_declared_form, outputs)], True

    def advanced(state: _State) -> _State:
        nonlocal is_first
        was_first, is_first = is_first, False
        flag, *results = turn(state.turn, state.going, *state.carried)
        if was_first:
            forms[:] = [(part.shape, part.dtype) for part in results[len(carried) :]]
        for parts, part in zip(state.gathered, results[len(carried) :], strict=True):
            if not is_numeric(part.dtype):  # A graph's lists hold only numbers.
                need_values()
            parts.append(as_data(part))
        index = state.turn
        index = kp.add(index, 1) if isinstance(index, Tensor) else constant(index + 1, np.int64)
        return _State(index, flag.reshape(()), results[: len(carried)], state.gathered)

    def proceeds(state: _State) -> Array:
        if count is None:
            return state.going
        return kp.minimum(state.going, kp.less(state.turn, as_data(count).reshape(())))

    def crossing(state: _State) -> _State:
        return _State(state.turn, state.going, _across(state.carried), _across(state.gathered))

    state = _State(constant(0, np.int64), going.reshape(()), carried, [[] for _ in outputs])
    turns = np.ravel(count.tolist())[0] if isinstance(count, np.ndarray | Sizes) else None
    is_short = turns is not None and type(turns) is not Size and turns <= MOST_UNROLLED
    if (is_short and is_innermost) or not intercepted():
        turns = math.inf if turns is None else turns
        while isinstance(state.going, np.ndarray) and state.going and state.turn < turns:
            state = advanced(state)
        if (isinstance(state.going, np.ndarray) or state.turn == turns) and all(state.gathered):
            return state.carried, [stack(parts, 0) for parts in state.gathered]
    state = while_loop(proceeds, lambda state: crossing(advanced(state)), crossing(state))
    return state.carried, [*map(_stacked, state.gathered, forms)]


def _across(values: Sequence[Any]) -> tuple[Any, ...]:
    """Values as they can leave a branch or a turn, where a sequence has no certain length."""
    return tuple(TensorList(as_data(x)) if isinstance(x, list) else as_data(x) for x in values)


def _declared_form(output: pb.ValueInfoProto) -> _Form:
    declared = NodeArg.of(output)
    shape = tuple(size if isinstance(size, int) else 0 for size in declared.shape)
    return shape, declared.dtype or FLOAT32


def _stacked(parts: TensorList, form: _Form) -> Array:
    def join(parts: TensorList, *shape: int) -> Array:
        return parts.stack() if len(parts) else np.empty((0, *shape), form[1])

    return host_call(join, parts, *form[0], name="stack")


def _moved(x: Array, source: int, destination: int) -> Array:
    order = [axis for axis in range(x.ndim) if axis != as_axis(source, x.shape)]
    order.insert(as_axis(destination, x.shape), as_axis(source, x.shape))
    return x.transpose(order)
