"""The forms of each operation: its dtypes, formats, shapes and options.

Shapes are small and odd, with larger, round ones to spare for a backend that takes no others. Each
option has a value that changes the result, whatever the others are.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from kernport.conformance.case import FULL_PRECISION, Case
from kernport.conformance.inputs import Input, floats, given, integers, planted, weights
from kernport.conformance.pairwise import AnyOf, Grid
from kernport.operations.arithmetic import ACTIVATIONS
from kernport.views import Shape
from kernport.windows import Window

UNARY = (
    *("exp", "neg", "abs", "reciprocal", "sqrt", "rsqrt", "log", "sin", "cos", "tanh", "erf"),
    *("sigmoid", "softplus", "relu", "leaky_relu", "silu", "gelu"),
)
BINARY = (
    *("subtract", "add", "multiply", "minimum", "maximum", "less", "less_equal", "greater"),
    *("greater_equal", "equal", "not_equal", "swiglu", "geglu"),
)
BLOCK_FORMATS = (
    *("q4_0", "q8_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
    *("iq4_nl", "iq4_xs", "mxfp4"),
)
_FLOAT_FORMATS = "f32", "f16", "bf16"


class _Types(NamedTuple):
    """The dtypes of the first array and of the others."""

    first: str
    rest: str
    widens: bool = False

    def x(self, *shape: int) -> Input:
        return _values(shape, self.first)

    def other(self, *shape: int) -> Input:
        return _values(shape, self.rest)

    def case(self, function: str, *arguments: Any, **options: Any) -> Case:
        return Case(function, *arguments, widens=self.widens, **options)


def _values(shape: Shape, dtype: str) -> Input:
    return floats(*shape, dtype=dtype, scale=20 if "int" in dtype else 1)


def _all(*dtypes: str) -> list[_Types]:
    return [_Types(dtype, dtype) for dtype in dtypes]


_FLOATS = _all("float32", "float16", "bfloat16", "float64")
_UP, _DOWN = _Types("float16", "float32"), _Types("float32", "float16")
#: Unlike dtypes reach a backend that looks at only one of them.
_MIXED = [*_FLOATS, _DOWN, AnyOf(_UP._replace(widens=True), _Types("float16", "float16", True))]
_NUMBERS = [*_MIXED, *_all("int32", "int64", "int8")]

_ARRAYS = [AnyOf((5, 37), (8, 512)), (3, 5, 19), AnyOf((37,), (512,))]
_LENGTHS = [AnyOf(77, 512)]
_INDICES = ["int64", "int32", "int16"]
_ACTIVATIONS = [AnyOf("silu", "relu")]
_EACH_ACTIVATION: Any = {"types": [AnyOf(*_FLOATS)], "activation": [*ACTIVATIONS]}
_GIVEN = [True]


def _arrays(types: _Types, options: dict[str, Any], **shapes: Shape) -> dict[str, Any]:
    """The options, with an array for each of these that is given."""
    return options | {name: types.other(*shapes[name]) for name in shapes if name in options}


def _is_idle(axis: int | None, shape: Shape) -> bool:
    """Whether an axis that is given is the last, and so as good as none, or beyond it."""
    return axis is not None and axis >= len(shape) - 1


def _spread(shape: Shape) -> Shape:
    """The shape of another operand, which has to broadcast if there are three axes."""
    return (shape[0], 1, shape[2]) if len(shape) == 3 else shape


def _elementwise() -> Iterator[Grid]:
    def unary(function: str, types: _Types, shape: Shape) -> Case:
        return types.case(function, types.x(*shape))

    def binary(function: str, types: _Types, shape: Shape) -> Case:
        return types.case(function, types.x(*shape), types.other(*_spread(shape)))

    def where(types: _Types, shape: Shape) -> Case:
        flags = integers(*shape, stop=2, dtype="bool")
        return types.case("where", flags, types.x(*shape), types.other(*shape))

    def axpy(types: _Types, shape: Shape) -> Case:
        return types.case("axpy", 0.5, types.x(*shape), types.other(*shape))

    def scal(types: _Types, shape: Shape) -> Case:
        return types.case("scal", -3, types.x(*shape))

    settings: Any = {"types": _MIXED, "shape": _ARRAYS}
    yield Grid(unary, settings | {"function": [AnyOf(*UNARY)]})
    yield Grid(binary, settings | {"function": [AnyOf(*BINARY)]})
    yield Grid(where, settings | {"types": [AnyOf(*_FLOATS)]})
    yield from (Grid(each, settings) for each in (axpy, scal))


def _along_axes() -> Iterator[Grid]:
    def norm(function: str, types: _Types, shape: Shape, **options: Any) -> Case | None:
        if _is_idle(options.get("axis"), shape):
            return None
        vector = (shape[options.get("axis", -1)],)
        options = _arrays(types, options, weight=vector, bias=vector)
        return types.case(function, types.x(*shape), **options)

    def reduction(function: str, types: _Types, shape: Shape, **options: Any) -> Case | None:
        if _is_idle(options.get("axis"), shape):
            return None
        k = [3] * (function == "top_k")
        return types.case(function, _positive(types.x(*shape)), *k, **{"axis": -1} | options)

    axes, settings = [AnyOf(1, 0)], {"types": _MIXED, "shape": _ARRAYS}
    for function, options in [
        ("softmax", {}),
        ("log_softmax", {}),
        ("l2_norm", {"eps": [20.0]}),
        ("rms_norm", {"weight": _GIVEN, "eps": [0.5]}),
        ("layer_norm", {"weight": _GIVEN, "bias": _GIVEN, "eps": [0.5]}),
    ]:
        yield Grid(partial(norm, function), settings, axis=axes, **options)  # type: ignore[arg-type]
    for function in "sum", "mean", "max", "min", "argmax", "top_k":
        yield Grid(partial(reduction, function), {"types": _NUMBERS, "shape": _ARRAYS}, axis=axes)


def _positive(x: Input) -> Input:
    """Mostly so. A sum that happened to cancel would lose its digits on any backend."""
    return replace(x, values=lambda rng, _: x.draw(rng) + 1)


def _movement() -> Iterator[Grid]:
    def copy(types: _Types, shape: Shape) -> Case:
        return Case("copy", types.x(*_spread(shape)), out=types.other(*shape))

    def concat(types: _Types, shape: Shape, axis: int | None = None) -> Case | None:
        if _is_idle(axis, shape):
            return None
        at = len(shape) - 1 if axis is None else axis
        second = types.other(*shape[:at], 2 * shape[at], *shape[at + 1 :])
        return types.case("concat", types.x(*shape), second, axis=at)

    def gather_along(types: _Types, shape: Shape, index: str, **options: Any) -> Case | None:
        if _is_idle(options.get("axis"), shape):
            return None
        size = shape[options.get("axis", -1)]
        x, indices = types.x(*shape), integers(*shape, start=-size, stop=size, dtype=index)
        return types.case("gather_along", x, indices, hostile={1: size}, **{"axis": -1} | options)

    def gather_rows(types: _Types, width: int, shape: Shape, index: str) -> Case:
        indices = integers(*shape, start=-11, stop=11, dtype=index)
        return types.case("gather_rows", types.x(11, width), indices, hostile={1: 11})

    def scatter_rows(types: _Types, shape: Shape, index: str, own: bool = False) -> Case | None:
        *outer, width = shape
        if own and not outer:
            return None
        # The last row is written, and none twice.
        places = [[[7, 0, -1, 3]], [[2, 8, 5, -8]]] if own else [7, 0, -1, 3]
        rows, out = types.x(*outer, 4, width), types.other(*outer, 9, width)
        return Case("scatter_rows", rows, given(places, index), out=out, hostile={1: 9})

    converting = [*_FLOATS, *_all("int32"), _UP, _DOWN]
    yield Grid(copy, {"types": converting, "shape": _ARRAYS})
    settings: Any = {"types": _NUMBERS, "shape": _ARRAYS}
    yield Grid(concat, settings, axis=[AnyOf(1, 0)])
    settings |= {"index": _INDICES}
    yield Grid(gather_along, settings, axis=[AnyOf(1, 0)])
    yield Grid(gather_rows, settings | {"width": _LENGTHS, "shape": [(3, 5), (7,)]})
    caches = [AnyOf((2, 3, 19), (2, 3, 64)), AnyOf((37,), (64,))]
    yield Grid(scatter_rows, settings | {"types": converting, "shape": caches}, own=_GIVEN)


def _vectors() -> Iterator[Grid]:
    def vector(function: str, types: _Types, length: int) -> Case:
        y = [_positive(types.other(length))] * (function == "dot")
        return types.case(function, _positive(types.x(length)), *y)

    for function in "dot", "nrm2", "asum", "iamax":
        yield Grid(partial(vector, function), {"types": _MIXED, "length": _LENGTHS})


def _products() -> Iterator[Grid]:
    def gemm(types: _Types, shape: Shape, **options: Any) -> Case | None:
        *stack, rows, inner, columns = shape
        if "beta" in options and "c" not in options:
            return None
        options = _arrays(types, options, c=(*stack, rows, columns)[options.get("c", 0) :])
        a, b = types.x(*stack, rows, inner), types.other(*stack, inner, columns)
        return types.case("gemm", a, b, **options)

    def gemv(types: _Types, shape: Shape, **options: Any) -> Case | None:
        if "beta" in options and "y" not in options:
            return None
        options = _arrays(types, options, y=shape[:1])
        return types.case("gemv", types.x(*shape), types.other(shape[1]), **options)

    def ger(types: _Types, shape: Shape, **options: Any) -> Case:
        options = _arrays(types, options, a=shape)
        return types.case("ger", types.x(shape[0]), types.other(shape[1]), **options)

    scaling: Any = {"alpha": [0.5], "beta": [-2]}
    shapes = [AnyOf((13, 45, 19), (128,) * 3), (1, 45, 19), AnyOf((2, 5, 9, 7), (2, 32, 32, 32))]
    # An addend has the result's axes from this one on.
    yield Grid(gemm, {"types": [*_MIXED, *_all("int8")], "shape": shapes}, c=[0, -1], **scaling)
    settings: Any = {"types": _MIXED, "shape": [AnyOf((33, 45), (128, 512))]}
    yield Grid(gemv, settings, y=_GIVEN, **scaling)
    yield Grid(ger, settings, a=_GIVEN, alpha=[-0.5])


#: Of x, less its last axis.
_ROWS = [(2,), AnyOf((1,), ()), AnyOf((35,), (64,)), (2, 9)]
_EPILOGUE: Any = {"bias": _GIVEN, "activation": _ACTIVATIONS, "residual": _GIVEN}


def _activations(types: _Types, *shape: int) -> Input:
    """Values that rounding to int8 leaves as they are. Its error varies widely over so few rows."""
    levels = planted(integers(*shape, start=-127, stop=128), (..., slice(None, None, 32)), 127)
    unit = 1 if types.first == "int8" else 1 / 64
    return Input(shape, types.first, values=lambda rng, _: levels.draw(rng) * unit)


def _linear(types: _Types, format: str | None, shape: Shape, size: Shape, **options: Any) -> Case:
    outputs, inputs = size
    w = weights(outputs, inputs, format) if format else types.other(outputs, inputs)
    scale = math.sqrt(inputs)  # Addends are as large as the products, so as to stand out.
    if format == "i8":
        w, scale = replace(_values(size, "int8"), format=format), 1500 * scale
    for name, addend in ("bias", (outputs,)), ("residual", (*shape, outputs)):
        if name in options:
            options[name] = floats(*addend, dtype=types.rest, scale=scale)
    return types.case("linear", _activations(types, *shape, inputs), w, **options)


def grids_of(formats: Sequence[str], columns: int, more: Sequence[str] = ()) -> Iterator[Grid]:
    """The operations on `Weights` in these formats, and all but `linear` in some more."""

    def shared(types: _Types, format: str, shape: Shape, size: Shape) -> Case:
        matrices = weights(64, size[1], format), weights(size[0], size[1], format)
        return Case("shared_linear", _activations(types, *shape, size[1]), *matrices)

    def experts(types: _Types, format: str, shape: Shape, size: Shape, index: str) -> Case:
        x, choices = _activations(types, *shape, size[1]), integers(*shape, stop=3, dtype=index)
        matrices = [weights(size[0], size[1], format)] * 3
        return types.case("expert_linear", x, choices, *matrices, hostile={1: 3})

    def gather(format: str, shape: Shape, index: str) -> Case:
        table = weights(11, columns, format)
        indices = integers(*shape, start=-11, stop=11, dtype=index)
        return Case("gather_rows", table, indices, tolerance=FULL_PRECISION, hostile={1: 11})

    sizes = [AnyOf((67, columns), (128, 2 * columns))]
    settings: Any = {"types": _MIXED, "format": formats, "shape": _ROWS, "size": sizes}
    yield Grid(_linear, settings, **_EPILOGUE)
    settings |= {"format": (formats := [*formats, *more])}
    yield Grid(shared, settings | {"types": _FLOATS, "shape": _ROWS[::-1]})
    yield Grid(experts, settings | {"shape": [(2, 2), (13,)], "index": _INDICES})
    yield Grid(gather, {"format": formats, "shape": [(3, 5), (7,)], "index": _INDICES})


def _weights() -> Iterator[Grid]:
    def quantize_rows(types: _Types, format: str, shape: Shape) -> Case:
        return Case("quantize_rows", types.x(*shape), format, tolerance=0)

    def activated(format: str | None, size: Shape, **settings: Any) -> Case | None:
        is_ragged = format in BLOCK_FORMATS and size[1] % 256
        return None if is_ragged else _linear(format=format, size=size, **settings)

    settings: Any = {"shape": _ROWS, "size": [AnyOf((35, 77), (128, 512))]}
    formats = [None, *_FLOAT_FORMATS]
    yield Grid(_linear, settings | {"types": _MIXED, "format": formats}, **_EPILOGUE)
    octets = {"types": [_Types("int8", "float32")], "format": ["i8"], "shape": [AnyOf((9,), (1,))]}
    yield Grid(_linear, settings | octets, **_EPILOGUE)
    yield from grids_of(BLOCK_FORMATS, 256, _FLOAT_FORMATS)
    # Only on small products do the two forms of gelu differ by more than rounding.
    sizes, rows = AnyOf((35, 5), (128, 512)), AnyOf((9,), (1,), (64,))
    settings = {"format": [AnyOf(*_FLOAT_FORMATS, None, *BLOCK_FORMATS)], "size": [sizes]}
    yield Grid(activated, settings | {"shape": [rows]} | _EACH_ACTIVATION)
    shapes = [(5, 96), (2, 3, 64)]
    yield Grid(quantize_rows, {"types": _FLOATS, "format": BLOCK_FORMATS[:5], "shape": shapes})


def _sequences() -> Iterator[Grid]:
    def rope(types: _Types, shape: Shape, pairs: int = 0, own: int = 0, **options: Any) -> Case:
        angles = types.other(*shape[0 if own else -2 : -1], pairs or shape[-1] // 2)
        return types.case("rope", types.x(*shape), angles, angles, **options)

    def attention(types: _Types, shape: Shape, **options: Any) -> Case | None:
        batch, heads, groups, tokens, keys, width, value_width = shape
        if tokens == 1 and "causal" in options:
            return None
        if "mask" in options:
            flags = integers(batch, 1, tokens, keys, stop=2, dtype="bool")
            allowed, added = planted(flags, (..., -20), True), types.x(batch, heads, tokens, keys)
            options["mask"] = allowed if options["mask"] is bool else added
        if "lengths" in options:
            lengths = [keys - 7, keys - 3][:batch]
            options |= {"lengths": given(lengths, options["lengths"])}
            options |= {"hostile": {"lengths": keys + 1}}
        k, v = (types.other(batch, groups, keys, each) for each in (width, value_width))
        return types.case("attention", types.x(batch, heads, tokens, width), k, v, **options)

    shapes = [AnyOf((2, 3, 5, 22), (1, 2, 8, 64)), AnyOf((5, 22), (8, 64))]
    yield Grid(rope, {"types": _MIXED, "shape": shapes}, interleaved=_GIVEN, pairs=[7], own=_GIVEN)
    prefill = AnyOf((2, 4, 2, 19, 37, 21, 27), *((1, 2, 2, 64, 64, x, x) for x in (64, 128)))
    decode = AnyOf((2, 4, 2, 1, 37, 21, 27), *((1, 2, 2, 1, 64, x, x) for x in (64, 128)))
    yield Grid(
        attention,
        {"types": _MIXED, "shape": [prefill, decode]},
        causal=_GIVEN,
        mask=[bool, float],
        scale=[0.4],
        lengths=[AnyOf("int32", "int64")],
        window=[11],
        soft_cap=[1.5],
    )


def _images() -> Iterator[Grid]:
    def convolution(
        format: str | None, types: _Types, size: Shape, groups: int = 1, **options: Any
    ) -> Case | None:
        if size == (1, 1) and "dilation" in options:
            return None
        filters = 8, 8 // groups, *size
        if format is None:
            x, weight = types.x(2, 8, 9, 13), types.other(*filters)
            options = _arrays(types, options, bias=(8,))
            return types.case("conv2d", x, weight, groups=groups, **options)
        sliding = options.get("stride", 1), options.get("dilation", 1), options.get("padding", 0)
        positions = Window.of(size, *sliding).positions((9, 13))
        options = _arrays(types, options, bias=(8,), residual=(2, *positions, 8))
        x, weight = types.x(2, 9, 13, 8), weights(8, math.prod(filters[1:]), format)
        return types.case("conv2d_nhwc", x, weight, size, groups=groups, **options)

    def pool(function: str, types: _Types, size: Shape, **options: Any) -> Case | None:
        is_inside = "count_padding" in options or options.get("kind") == "mean_inside"
        if is_inside and "padding" not in options:
            return None
        if function == "pool2d_nhwc":
            kind = options.pop("kind", "max")
            return types.case(function, types.x(2, 9, 13, 11), kind, size, **options)
        return types.case(function, types.x(2, 3, 9, 13), size, **options)

    sliding: Any = {"stride": [AnyOf((3, 2), 2)], "padding": [AnyOf(((1, 2), (2, 1)), 1)]}
    dilated = sliding | {"dilation": [AnyOf((2, 3), 2)]}
    options = dilated | {"groups": [2, 8], "bias": _GIVEN, "activation": _ACTIVATIONS}
    settings: Any = {"types": _MIXED, "size": [AnyOf((2, 3), (3, 3), (1, 1))]}
    yield Grid(convolution, settings | {"format": [None]}, **options)
    formats = {"format": _FLOAT_FORMATS}
    yield Grid(convolution, settings | formats, residual=_GIVEN, **options)
    for format in None, AnyOf(*_FLOAT_FORMATS):
        yield Grid(convolution, settings | {"format": [format]} | _EACH_ACTIVATION)
    settings |= {"size": [AnyOf((3, 4), (3, 3))]}
    yield Grid(partial(pool, "max_pool2d"), settings, **dilated)
    yield Grid(partial(pool, "avg_pool2d"), settings, count_padding=[False], **sliding)
    yield Grid(partial(pool, "pool2d_nhwc"), settings, kind=["mean", "mean_inside"], **dilated)


_GROUPS = _elementwise, _along_axes, _movement, _vectors, _products, _weights, _sequences, _images
GRIDS = [grid for group in _GROUPS for grid in group()]
