import pickle

import gguf
import ml_dtypes
import numpy as np
import pytest

import kernport as kp
from tests.helpers import nmse, normal


@pytest.mark.parametrize("format", kp.FORMATS.values(), ids=lambda format: format.name)
def test_every_format_is_as_gguf_defines_it(format):
    kind = gguf.GGMLQuantizationType[format.name.upper()]
    assert (kind, *gguf.GGML_QUANT_SIZES[kind]) == format[1:4]
    # Small bytes make small, finite scales, wherever a format keeps them.
    data = np.random.default_rng(0).integers(0, 60, (64, format.row_bytes(512)), np.uint8)
    w, wanted, x = (
        kp.Weights(format.name, (64, 512), data),
        gguf.dequantize(data, kind),
        normal(8, 512),
    )
    np.testing.assert_array_equal(kp.dequantize(w), wanted)
    assert nmse(kp.linear(x, w), x @ wanted.astype(float).T) < 1e-4


def test_bfloat16_rounds_as_ml_dtypes_does():
    matrix = normal(64, 64)
    matrix[0, :4] = np.nan, -np.inf, 3.4e38, 1.00390625
    wanted = matrix.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(kp.dequantize(kp.quantize(matrix, "bf16")), wanted)


@pytest.mark.parametrize(
    "make", [lambda m: kp.quantize(m, "f32"), lambda m: kp.Weights("f32", m.shape, m)]
)
def test_weights_are_immutable(make):
    matrix = normal(4, 32)
    w, before = make(matrix), matrix.copy()
    matrix[:] = 0
    kp.dequantize(w)[:] = 0
    assert (kp.dequantize(w) == before).all()
    with pytest.raises(ValueError, match="read-only"):
        w.data[0] = 0


def test_a_read_only_buffer_is_used_in_place():
    data = bytes(36)
    assert np.shares_memory(kp.Weights("q4_0", (2, 32), data).data, np.frombuffer(data, np.uint8))


def test_weights_pickle_in_the_portable_form():
    w, x = kp.quantize(normal(40, 64), "q4_0"), normal(64)
    before = pickle.dumps(w)
    wanted = kp.linear(x, w)
    assert pickle.dumps(w) == before
    assert (kp.linear(x, pickle.loads(before)) == wanted).all()
