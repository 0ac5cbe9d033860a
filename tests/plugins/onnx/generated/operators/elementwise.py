"""Operators that compute each element from those in the same place."""

from dataclasses import replace

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from tests.plugins.onnx.generated import departs, generates
from tests.plugins.onnx.generated.comparison import judged
from tests.plugins.onnx.generated.drawing import kind_of
from tests.plugins.onnx.generated.schemas import code_of


def operand(draw, at=0, shape=None, **values):
    dtype = draw.dtype(draw.schema.inputs[at].type_str)
    return draw.array(draw.shape() if shape is None else shape, dtype, **{"edges": True} | values)


def operands(draw, count, **values):
    """Of one dtype, and shapes that broadcast."""
    shape, dtype = draw.shape(), draw.dtype(draw.schema.inputs[0].type_str)
    values = {"edges": True} | values
    return [draw.array(draw.broadcastable(shape), dtype, **values) for _ in range(count)]


UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Erf Exp Floor HardSwish IsNaN Log
    Mish Neg Not Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh
"""
BINARY = """
    Add And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual Mul Or Sub
    Xor
"""


@generates(*UNARY.split())
def unary(draw):
    reach = draw.choice([1, 4, 30])
    x = operand(draw, low=-reach, high=reach)
    # The function body has its factor of a sixth in float32.
    return draw.node(x, slack=1e4 if (draw.operator, x.dtype) == ("HardSwish", float) else 1)


@departs("Sign", right=lambda node: [np.asarray(np.sign(node.inputs[0]))])
def sign_of_narrow_nan(node):
    """It gives 0 for a NaN of 16 bits, and NaN for wider ones, as the reference does for all."""
    return node.inputs[0].itemsize == 2 and np.isnan(node.inputs[0]).any()


@departs("Softplus", right=lambda node: [np.asarray(np.logaddexp(node["X"], 0), node["X"].dtype)])
def softplus_by_its_function_body(node):
    """It has a kernel only for float32, and the power in the body overflows."""
    return node["X"].dtype != np.float32 and (node["X"] > 80).any()


@generates("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "Swish", "ThresholdedRelu")
def activation(draw):
    least = 0.1 if draw.operator == "Celu" else -2
    options = {
        name: draw.maybe(draw.choice([draw.uniform(least, 3), draw.uniform(0.1, 3), 1.0, 2.0]))
        for name in sorted(draw.schema.attributes)
    }
    return draw.node(operand(draw), **options)


@generates("Shrink")
def shrink(draw):
    """onnxruntime computes in float32, so the values are those that it holds."""
    dtype, lambd = draw.dtype(), draw.choice([draw.uniform(0, 3), 2.0])
    x = draw.array(draw.shape(), dtype, edges=kind_of(dtype) == "f" and [np.nan, np.inf, -np.inf])
    bias = draw.maybe(draw.choice([0.25, -1.5, 0.5]))
    return draw.node(x, lambd=draw.maybe(lambd), bias=bias, slack=1e3 if dtype == np.float64 else 1)


@generates("Gelu")
def gelu(draw):
    return draw.node(operand(draw), approximate=draw.choice([None, "none", "tanh"]))


@generates("SwiGLU")
def gated(draw):
    gate = operand(draw, edges=[np.nan, np.inf, 100, -100])
    up = draw.array(gate.shape, gate.dtype)
    return draw.node(gate, up, alpha=draw.maybe(draw.uniform(0.1, 2)))


def gated_by_numpy(node):
    gate, up = (x.astype(float) for x in node.inputs)
    swish = gate / (1 + np.exp(-(node["alpha"] or 1) * gate))
    return [np.asarray(swish * up).astype(node.inputs[0].dtype)]


@departs("SwiGLU", right=gated_by_numpy)
def swiglu(node):
    """It cannot run the Swish in its function body."""
    return True


@generates("IsInf")
def is_infinite(draw):
    return draw.node(operand(draw), detect_negative=draw.flag(), detect_positive=draw.flag())


@generates(*BINARY.split())
def binary(draw):
    return draw.node(*operands(draw, 2))


@generates("Div", "Mod")
def division(draw):
    x, y = operands(draw, 2, low=-20, high=20)
    if kind_of(y.dtype) != "f":  # The processor traps on these.
        y[(y == 0) | (y == -1) & (x == np.iinfo(x.dtype).min).any()] = 3
    return draw.node(x, y, **{"fmod": draw.flag()} if draw.has("fmod") else {})


@generates("BitShift")
def shift(draw):
    x, y = operands(draw, 2, low=-70, high=70)
    return draw.node(x, y, direction=draw.choice(["LEFT", "RIGHT"]))


@generates("Pow")
def power(draw):
    shape = draw.shape()
    x = operand(draw, 0, draw.broadcastable(shape), edges=False)
    dtype = draw.dtype("T1") if draw.opset >= 12 else x.dtype
    sizes = draw.choice([(), (1,), draw.broadcastable(shape)])
    if kind_of(x.dtype) == "f":
        x = draw.array(x.shape, x.dtype, edges=True)
        return draw.node(x, draw.array(sizes, dtype, edges=[0.5, 2, 3, 1, 0, 11]))
    return draw.node(abs(x) + (kind_of(dtype) == "f"), draw.array(sizes, dtype, 0, 9))


@departs("Pow")
def root_of_minus_infinity(node):
    """C's pow gives infinity, and NumPy NaN. The spec does not say."""
    return np.isneginf(node.inputs[0].astype(float)).any() and (node.inputs[1] == 0.5).any()


@generates("Max", "Min")
def extreme(draw):
    return draw.node(*operands(draw, draw.integer(1, 4)))


@generates("Sum", "Mean")
def total(draw):
    edges = draw.choice([[np.nan, np.inf, -np.inf], [60000]])
    return draw.node(*operands(draw, draw.integer(1, 4), edges=edges), slack=3)


@generates("PRelu")
def prelu(draw):
    x = operand(draw)
    return draw.node(x, draw.array(draw.broadcastable(x.shape), x.dtype, edges=True))


@departs(
    "PRelu", right=lambda node: [np.where(node["X"] < 0, node["X"] * node["slope"], node["X"])]
)
def zero_on_an_infinite_slope(node):
    """It multiplies a zero by the slope, where the spec passes it on."""
    return (node["X"] == 0).any() and not np.isfinite(node["slope"]).all()


@generates("Where")
def where(draw):
    shape, dtype = draw.shape(), draw.dtype()
    inputs = (draw.array(draw.broadcastable(shape), x, edges=True) for x in (bool, dtype, dtype))
    return draw.node(*inputs)


@generates("Clip")
def clip(draw):
    x = operand(draw)
    if draw.opset < 11:
        low, high = (draw.maybe(draw.uniform(-4, 4)) for _ in range(2))
    else:
        edges = [np.inf, -np.inf] if kind_of(x.dtype) == "f" else True
        low, high = (draw.maybe(draw.array((), x.dtype, edges=edges)) for _ in range(2))
    return draw.node(x, min=low, max=high)


@departs("Clip")
def clip_of_halves_as_floats(node):
    """In opset 11 it widens float16, and so takes a missing bound from float32."""
    lacks_bound = node["min"] is None or node["max"] is None
    return node.opset == 11 and node.inputs[0].dtype == np.float16 and lacks_bound


@generates("Dropout")
def dropout(draw):
    x = operand(draw)
    if draw.opset < 12:
        return draw.node(x, ratio=draw.maybe(draw.uniform(0, 0.9)), outputs=draw.integer(1, 2))
    is_training = draw.chance(0.3)
    return draw.node(
        x,
        ratio=np.array(0 if is_training else 0.3, draw.dtype("T1")),
        training_mode=draw.maybe(np.array(is_training)),
        seed=draw.maybe(7),
        outputs=draw.integer(1, 2),
    )


def all_kept(node):
    x = node.inputs[0]
    return [x, np.ones(x.shape, bool if node.opset >= 10 else x.dtype)]


@departs("Dropout", right=all_kept)
def mask_of_old_dropout(node):
    """Before opset 12 its mask is zeros, though nothing is dropped."""
    return node.opset < 12 and len(node.outputs) == 2


@generates("Cast", "CastLike")
def cast(draw):
    """A float that an integer type cannot hold has no defined result."""
    source, target, shape = draw.dtype("T1"), draw.dtype("T2"), draw.shape()
    kinds = kind_of(source) + kind_of(target)
    if kinds[0] == "O":
        words = ["0", "1", "7", "+3", "05"] + ["-2", "-0"] * (kinds[1] != "u")
        floats = ["1e-2", "-2.5", "3.14159", "1E3", "INF", "+inf", "-INF", "NaN", ".5", "1e30"]
        words += floats * (kinds[1] == "f")
        words = np.array([x for x in words if "e8m0" not in target.name or x[0] != "-"], object)
        x = np.array(words[draw.integers(shape, 0, len(words) - 1)], object)
    elif kinds in ("fi", "fu"):
        most = 1 if "2" in target.name[-1] and target.itemsize == 1 else 6
        least = 0.1 if "e8m0" in source.name else -most * (kinds[1] == "i")
        x = draw.array(shape, source, least, most if least <= 0 else 1)
    elif "e8m0" in target.name:  # Which has no sign.
        x = draw.array(
            shape,
            source,
            0.1,
            1 if "int2" in source.name else 6,
            edges=kinds[0] == "f" and [0, np.inf],
        )
    else:
        reach = draw.choice([4, 4, 1000])
        x = draw.array(shape, source, -reach, reach, edges=True)
    options = {"saturate": draw.flag(), "round_mode": draw.choice([None, "up", "down", "nearest"])}
    if draw.operator == "Cast":
        return draw.node(x, to=code_of(target), **options)
    return draw.node(x, draw.array(draw.shape(most_rank=1), target), **options)


def target_of(node):
    return (
        node.inputs[1].dtype
        if node.operator == "CastLike"
        else tensor_dtype_to_np_dtype(node["to"])
    )


def rounded_to_even(node):
    return [np.asarray(np.rint(node.inputs[0].astype(float))).astype(target_of(node))]


@departs("Cast", "CastLike", right=rounded_to_even)
def tie_in_less_than_a_byte(node):
    """It rounds a half away from zero, where ONNX's pages on int4 and int2 round it to even."""
    is_narrow = target_of(node).name.endswith(("int2", "int4"))
    x = node.inputs[0]
    return is_narrow and kind_of(x.dtype) == "f" and (x.astype(float) % 1 == 0.5).any()


def as_a_cast(node):
    attributes = node.attributes | {"to": code_of(target_of(node))}
    return judged(replace(node, operator="Cast", inputs=node.inputs[:1], attributes=attributes))


@departs("CastLike", right=as_a_cast)
def round_mode_by_its_function_body(node):
    """The body does not pass the mode on to its Cast, which then rounds up."""
    return "e8m0" in target_of(node).name and node["round_mode"] not in (None, "up")


def cast_by_numpy(node):
    return [node.inputs[0].astype(float).astype(target_of(node))]


@departs("Cast", "CastLike", right=cast_by_numpy)
def truth_of_a_negative_zero(node):
    """It is true for an 8-bit float, where the spec makes both zeros false."""
    return node.inputs[0].dtype.name.startswith("float8") and kind_of(target_of(node)) == "b"


@departs("Cast", "CastLike", right=cast_by_numpy)
def overflow_without_saturation(node):
    """Just out of range, it gives 448 and not NaN in E4M3FN, and NaN and not infinity in E5M2."""
    span = {"float8_e4m3fn": (480, 496), "float8_e5m2": (61440, 65536)}.get(target_of(node).name)
    if not span or node["saturate"] != 0:
        return False
    x = abs(node.inputs[0].astype(float))
    return ((span[0] <= x) & (x <= span[1])).any()


@generates("BitCast")
def bit_cast(draw):
    return draw.node(operand(draw), to=code_of(draw.dtype("T2", kinds="fiu")))
