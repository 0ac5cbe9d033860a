"""`gguf.quants` reads what is written here, and llama.cpp's quantizers are the bar."""

import gguf
import numpy as np
import pytest

import kernport as kp
from tests import llama_cpp
from tests.helpers import nmse, normal

BITS = {"q4_k": 4, "q5_k": 5, "q6_k": 6}
pytestmark = pytest.mark.parametrize("format", BITS)


def round_trip(x, format):
    return gguf.dequantize(kp.quantize(x, format).data, gguf.GGMLQuantizationType[format.upper()])


def plain_rounding(x, format):
    """Each group's range cut evenly, with scales that are not rounded at all."""
    groups, levels = x.reshape(-1, 16 if format == "q6_k" else 32), 2 ** BITS[format]
    low, high = np.minimum(groups.min(1, keepdims=True), 0), groups.max(1, keepdims=True)
    step = (high - low) / (levels - 1)
    if format == "q6_k":
        low, step = 0, np.maximum(high, -low) / 31
    return (np.rint((groups - low) / step) * step + low).reshape(x.shape)


@pytest.mark.parametrize("scale", [0.02, 1, 3000])
def test_the_search_beats_plain_rounding(format, scale):
    x = normal(150, 512) * np.float32(scale)  # more blocks than are searched at once
    assert nmse(round_trip(x, format), x) < 0.9 * nmse(plain_rounding(x, format), x)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: abs(x) + 1,
        lambda x: -abs(x) - 1,
        lambda x: x * 1e-4,  # whose units are subnormal in float16
        lambda x: x**3,
        lambda x: x * np.repeat(np.float32([1, 0, 0.1, 4]), 64),
        lambda x: 0 * x + 0.3,
        lambda x: 0 * x - 0.3,
    ],
)
def test_awkward_weights(format, change):
    x = change(normal(16, 256))
    assert nmse(round_trip(x, format), x) < 3 * 4.0 ** -BITS[format]


def test_zeros_stay_zeros_and_a_nan_stays_in_its_block(format):
    x = normal(5, 256)
    x[0], x[1, 77], x[2, 5], x[3, 9] = 0, np.nan, np.inf, -np.inf
    found = kp.dequantize(kp.quantize(x, format))
    assert not found[0].any()
    assert not np.isfinite(found[1:4]).any()
    np.testing.assert_array_equal(found[4:], round_trip(x[4:], format))


def test_any_layout_and_no_rows(format):
    x = normal(256, 6, dtype=np.float16).T
    wanted = kp.quantize(x.astype(np.float32, order="C"), format).data
    np.testing.assert_array_equal(kp.quantize_rows(x[None], format), wanted[None])
    assert kp.quantize(x[:0], format).shape == (0, 256)


@pytest.mark.slow
@pytest.mark.parametrize("tails", [4, 1000], ids=["heavy tails", "normal"])
def test_the_error_is_below_that_of_llama_cpp(format, tails):
    x = np.float32(np.random.default_rng(0).standard_t(tails, (64, 2048)) * 0.02)
    theirs = kp.dequantize(kp.Weights(format, x.shape, llama_cpp.quantize_rows(x, format)))
    assert nmse(round_trip(x, format), x) < nmse(theirs, x)
