"""Which calls the kernels cannot take, and why."""

import kernport as kp
from kernport.primitives import weak
from kernport_jit.added_formats import has_kernels
from kernport_jit.kernels import elementwise, phases, quantize, scores, top_k

_FLOATS = {"float32", "float16", "bfloat16"}
_INTEGERS = {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_EXACT_AS_FLOATS = {"bool", "int8", "uint8", "int16", "uint16", *_FLOATS}
_INDICES = {"int32", "int64"}
_CLOSED_ON_INTEGERS = {
    *("add", "subtract", "multiply", "negative", "absolute", "minimum", "maximum", "where"),
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"),
}

#: For operations that take indices or a mask, the places of those among the arguments.
_INDEX_AT = {
    "gather_rows": 1,
    "scatter_rows": 1,
    "gather_along": 1,
    "expert_linear": 1,
    "attention": 6,
}
_MOVES = {"copy", "concat", "gather_rows", "scatter_rows", "gather_along"}
_MAKES_INTEGERS = {"argmax", "iamax", "top_k", "quantize_rows"}


def lack(call: kp.Call) -> str | None:
    for operand in call.operands:
        if 0 in operand.shape:
            return "an operand is empty"
        if isinstance(operand, kp.Weights) and not has_kernels(operand.format):
            return f"there is no kernel for {operand.format}"
    return _lack_of_dtype(call) or _lack_of_room(call)


def _lack_of_dtype(call: kp.Call) -> str | None:
    name, arguments = call.operation, list(call.arguments)
    indices = arguments.pop(_INDEX_AT[name]) if name in _INDEX_AT else None
    if indices is not None and indices.dtype.name not in _INDICES:
        return f"there is no kernel for {indices.dtype} indices"
    dtypes = [x.dtype.name for x in arguments if hasattr(x, "dtype")]
    dtypes += [] if name in _MAKES_INTEGERS else [call.dtype.name]
    if name in _MOVES and len(set(dtypes)) == 1 and call.dtype.itemsize <= 8:
        return None
    if name == "gemm" and dtypes == ["int8", "int8", "int32"] and arguments[3] == 1:
        return None
    if any(isinstance(x, kp.Weights) and x.format == "i8" for x in arguments):
        exact = name == "linear" and dtypes[0] == "int8" and {*dtypes[1:]} <= {"int32", *_FLOATS}
        return None if exact else "i8 weights have a kernel only for linear on int8"
    if name in ("copy", "elementwise"):
        expression = arguments[0] if name == "elementwise" else elementwise.IDENTITY
        dtypes = [] if _evaluates(expression, dtypes[:-1], dtypes[-1]) else dtypes
    if name == "attention" and "bool" not in dtypes[:3]:
        dtypes = [dtype for dtype in dtypes if dtype != "bool"]
    return next((f"there is no kernel for {each}" for each in dtypes if each not in _FLOATS), None)


def _evaluates(expression: kp.Expression, inputs: list[str], result: str) -> bool:
    """Whether one kind of number, float32 or the arrays' one integer type, gives NumPy's answer."""
    numbers = {*inputs, result} - {"bool"}
    if not numbers <= _FLOATS | _INTEGERS:
        return False
    if result in _FLOATS:
        return True
    if numbers & _FLOATS:
        return result != "uint64" and {*inputs} <= _EXACT_AS_FLOATS
    if expression is elementwise.IDENTITY:
        return True
    return len(numbers) <= 1 and expression.evaluate(
        [True] * expression.arity,
        lambda constant: isinstance(weak(constant), int),
        lambda name, *whole: name in _CLOSED_ON_INTEGERS and all(whole),
    )


def _lack_of_room(call: kp.Call) -> str | None:
    name, arguments = call.operation, call.arguments
    if name == "elementwise" and len(call.operands) > elementwise.MAX_OPERANDS:
        return f"there are more than {elementwise.MAX_OPERANDS} operands"
    if name == "attention" and max(arguments[0].shape[3], call.shape[3]) > scores.MAX_WIDTH:
        return f"heads are wider than {scores.MAX_WIDTH}"
    if name == "quantize_rows" and arguments[1] not in quantize.QUANTIZERS:
        return f"there is no kernel that writes {arguments[1]}"
    if name == "top_k" and arguments[0].shape[arguments[2]] > top_k.MAX_LENGTH:
        return "the axis has over 32 bits of places"
    if name == "conv2d_nhwc" and arguments[1].format not in ("f32", "f16", "bf16"):
        return f"there is no kernel for filters in {arguments[1].format}"
    for window in (each for each in arguments if isinstance(each, kp.Window)):
        if name in ("conv2d", "pool2d") and window.stride[1] > phases.MAX_STRIDE:
            return f"the stride across is over {phases.MAX_STRIDE}"
    return None
