"""NaN, infinities and huge values reach the results that see them, and no others."""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import kernport as kp
from tests.helpers import assert_close, normal
from tests.hidden_keys import check_hidden_keys
from tests.plugins.jit.targets import check, every_target, in_float64

pytestmark = every_target


class Matrix(NamedTuple):
    """Becomes `Weights`, once values are planted in it."""

    values: np.ndarray
    format: str


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def size(self, most, least=1):
        return int(self.rng.integers(least, most + 1))

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def floats(self, *shape):
        """A view in a larger array of NaN, which a kernel that reads past an edge would meet."""
        room = np.full([size + 2 for size in shape], np.nan, np.float32, self.one_of(*"CCCF"))
        view = room[(slice(1, -1),) * len(shape)]
        view[...] = self.rng.standard_normal(shape)
        return self.one_of(view, view.copy())

    def matrix(self, *shape):
        return Matrix(self.floats(*shape), self.one_of("f32", "f16"))


def along_an_axis(draw):
    name = draw.one_of(
        *("sum", "mean", "max", "min", "argmax", "softmax", "log_softmax"),
        *("l2_norm", "rms_norm", "layer_norm"),
    )
    x, axis = draw.floats(draw.size(3), draw.size(40, 3), draw.size(40, 3)), draw.size(2)
    vectors = [draw.floats(x.shape[axis])] * {"rms_norm": 1, "layer_norm": 2}.get(name, 0)
    return name, [x, *vectors], {"axis": axis}


def vectors(draw):
    x, y = (draw.floats(size) for size in [draw.size(70)] * 2)
    a = draw.floats(len(x), len(y))
    name, *arguments = draw.one_of(
        *[("dot", x, y), ("asum", x), ("nrm2", x), ("iamax", x), ("scal", 0, x), ("ger", x, y, a)],
        *[("axpy", 0.5, x, y), ("gemv", a, x, y, 2, 0), ("gemv", a, x, y, 0, 3)],
    )
    return name, arguments, {}


def products(draw):
    rows, inner, columns = draw.one_of(1, draw.size(30)), draw.size(70), draw.size(40)
    x, added = draw.floats(2, rows, inner), draw.floats(2, rows, columns)
    w, choices = draw.matrix(columns, inner), draw.rng.integers(2, size=(2, rows))
    name, *arguments = draw.one_of(
        ("gemm", x, draw.floats(inner, columns), added, 1, draw.one_of(0, 2)),
        ("linear", x, draw.one_of(w, w.values), draw.floats(columns), "relu", added),
        ("shared_linear", x, w, draw.matrix(8, inner)),
        ("expert_linear", x, choices, w, w._replace(values=draw.floats(columns, inner))),
    )
    return name, arguments, {}


def rope(draw):
    x = draw.floats(2, draw.size(5), draw.size(50, 2))
    angles = x.shape[1], draw.size(x.shape[2] // 2)
    return "rope", [x, draw.floats(*angles), draw.floats(*angles), draw.one_of(True, False)], {}


def pooling(draw):
    x, size = draw.floats(2, *(draw.size(20, 4) for _ in range(3))), draw.size(4)
    options = {"size": size, "stride": draw.size(3), "padding": draw.size(size - 1, 0)}
    name, *rest = draw.one_of(["max_pool2d"], ["avg_pool2d"], *[["pool2d_nhwc", "max"]] * 2)
    return name, [x, *(draw.one_of(each, "mean", "mean_inside") for each in rest)], options


def convolution(draw, winograd=False):
    channels, outputs, groups = draw.one_of((3, 10, 1), (9, 9, 9), (6, 4, 2))
    image, size = (draw.size(12, 7), draw.size(12, 7)), (draw.size(3), draw.size(3))
    options = {"stride": draw.size(2), "dilation": draw.size(2)}
    if winograd:
        channels, outputs, groups = draw.size(19, 16), draw.one_of(16, 19, 19, 260), 1
        image, size, options = (draw.size(21, 17), draw.size(21, 17)), (3, 3), {}
    options |= {"padding": draw.size(2, 0), "groups": groups}
    if draw.one_of(True, False):
        filters = draw.floats(outputs, channels // groups, *size)
        return "conv2d", [draw.floats(2, channels, *image), filters, draw.floats(outputs)], options
    filters = draw.matrix(outputs, size[0] * size[1] * channels // groups)
    return "conv2d_nhwc", [draw.floats(2, *image, channels), filters, size], options


CALLS = {each.__name__: each for each in (along_an_axis, vectors, products, rope, pooling)}
CALLS |= {"convolution": convolution, "winograd": partial(convolution, winograd=True)}


@np.errstate(all="ignore")
def exactly(name, x, *rest, **options):
    """The suite's rope multiplies by the imaginary unit, and its mean takes NaN for padding."""
    if name == "rope":
        (cos, sin, interleaved), result = rest, x.astype(float)
        i = np.arange(cos.shape[-1])
        i, j = (2 * i, 2 * i + 1) if interleaved else (i, i + len(i))
        a, b = result[..., i], result[..., j]
        result[..., i], result[..., j] = a * cos - b * sin, b * cos + a * sin
        return result
    if "pool" not in name:
        return in_float64(name, x, *rest, **options)
    peaks = in_float64(name.replace("avg", "max"), x, *["max"] * len(rest), **options)
    with warnings.catch_warnings(action="ignore"):
        return np.where(np.isnan(peaks), np.nan, in_float64(name, x, *rest, **options))


@pytest.mark.parametrize("kind", CALLS)
def test_a_planted_value_reaches_just_the_results_that_see_it(target, kind, search):
    def packed(arguments):
        return [kp.quantize(*x) if isinstance(x, Matrix) else x for x in arguments]

    def one(seed):
        name, arguments, options = CALLS[kind](draw := Draw(seed))
        before = exactly(name, *packed(arguments), **options)
        arrays = [x.values if isinstance(x, Matrix) else x for x in arguments]
        arrays = [x for x in arrays if getattr(x, "dtype", None) == np.float32]
        for value in draw.one_of(np.nan, 1e30, 10.0 ** draw.size(7, 2)), np.inf, -np.inf:
            if draw.one_of(True, False):
                x = draw.one_of(arrays[0], *arrays)
                x[*draw.rng.integers(x.shape)] = value
        arguments = packed(arguments)
        found = getattr(kp, name)(*arguments, **options)
        found = np.concatenate(found, -1) if name == "shared_linear" else np.asarray(found)
        wanted = exactly(name, *arguments, **options)
        with np.errstate(over="ignore"):
            untouched, wanted = wanted == before, wanted.astype(np.float32)
        tolerance = 1e-8 if kind == "winograd" else 1e-10
        for part in untouched, ~untouched:
            # A few results may be small by cancellation, so that their rounding shows.
            assert_close(found[part], wanted[part], tolerance if part.sum() > 20 else 1e-5)

    with kp.using(target):
        search(one, 12)


def test_what_is_hidden_from_attention_has_no_effect(target, search):
    with kp.using(target):
        search(check_hidden_keys, 30)


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38, 1e30, 1e5])
def test_winograd_keeps_one_pixel_to_the_nine_results_that_see_it(target, value):
    x, filters = normal(1, 16, 24, 24), normal(16, 16, 3, 3) / 8
    x[0, 5, 9, 14] = value
    sees = np.zeros((1, 16, 24, 24), bool)
    sees[..., 8:11, 13:16] = True
    wanted = in_float64("conv2d", x, filters, padding=1)
    w = kp.quantize(np.moveaxis(filters, 1, 3).reshape(16, -1), "f32")
    with kp.using(target):
        last = kp.conv2d_nhwc(np.moveaxis(x, 1, 3), w, 3, padding=1)
        for found in kp.conv2d(x, filters, padding=1), np.moveaxis(last, 3, 1):
            assert_close(found[sees], wanted[sees], 1e-8)
            assert_close(found[~sees], wanted[~sees], 1e-8)


def test_a_depthwise_filter_that_is_not_finite_meets_the_padding(target):
    filters = normal(4, 9)
    filters[1, 3], filters[2, 1] = np.inf, np.nan
    with kp.using(target):
        check(
            "conv2d_nhwc", normal(1, 5, 5, 4), kp.quantize(filters, "f32"), 3, padding=1, groups=4
        )


@pytest.mark.parametrize("format", ["q4_1", "q8_0"])
def test_a_row_of_a_quantized_product_spoils_no_other(target, format):
    w = kp.quantize(normal(13, 64), format)
    with kp.using(target):
        for rows in 3, 41:
            x = normal(rows, 64)
            clean, experts = (
                kp.linear(x, w),
                partial(kp.expert_linear, x, np.arange(rows) % 2, w, w),
            )
            chosen = experts()
            x[0, 3], x[-1, 63] = np.nan, np.inf
            for found, wanted in (kp.linear(x, w), clean), (experts(), chosen):
                assert not np.isfinite(found[[0, -1]]).any()
                np.testing.assert_array_equal(found[1:-1], wanted[1:-1])
