import numpy as np
import pytest

import kernport as kp
from tests.helpers import normal

X, Q, W = normal(3, 32), normal(1, 4, 2, 8), kp.quantize(normal(5, 32), "q4_0")
READ_ONLY = np.broadcast_to(X, X.shape)

BAD = [
    (lambda: kp.linear(normal(3, 31), W), ValueError, "31 is not 32"),
    (lambda: kp.linear(X, normal(32)), ValueError, r"w must have shape \(outputs, inputs\)"),
    (lambda: kp.linear(np.float32(1), W), ValueError, "x must have shape"),
    (lambda: kp.linear(W, W), TypeError, "x must be an array of numbers, not Weights"),
    (lambda: kp.linear(X.astype(complex), W), TypeError, "real numbers, not complex128"),
    (lambda: kp.linear(X, W, out=normal(3, 4)), ValueError, r"out has shape \(3, 4\)"),
    (lambda: kp.linear(X, W, out=np.zeros((3, 5), int)), TypeError, "out has dtype int64"),
    (lambda: kp.linear(X, W, out=[0]), TypeError, "out must be an array"),
    (lambda: kp.softmax(X, out=READ_ONLY), ValueError, "read-only"),
    (lambda: kp.softmax(X, out=X.astype(X.dtype.newbyteorder())), TypeError, "byte order"),
    (lambda: kp.softmax(X, axis=2), ValueError, "no axis 2"),
    (lambda: kp.softmax(X, axis=1.0), TypeError, "axis must be an integer"),
    (lambda: kp.softmax("text"), TypeError, "real numbers"),
    (lambda: kp.softmax([[1], [1, 2]]), TypeError, "x is not an array"),
    (lambda: kp.softmax(None), TypeError, "not NoneType"),
    (lambda: kp.rms_norm(X, normal(31)), ValueError, r"weight has shape \(31,\)"),
    (lambda: kp.rms_norm(X, eps=-1), ValueError, "eps must not be negative"),
    (lambda: kp.rms_norm(X, eps="small"), TypeError, "eps must be a number"),
    (lambda: kp.add(X, normal(4)), ValueError, "do not broadcast"),
    (lambda: kp.add(np.int8([1]), 300), ValueError, "out of bounds for int8"),
    (lambda: kp.subtract(np.bool([1]), np.bool([1])), TypeError, "boolean subtract"),
    (lambda: kp.elementwise(kp.Expression.input(1), X), ValueError, "2 inputs, not 1"),
    (lambda: kp.Expression("exq", 1), ValueError, "did you mean 'exp'"),
    (lambda: kp.gemm(X, X), ValueError, "32 is not 3"),
    (lambda: kp.gemv(X, X), ValueError, "x must have shape"),
    (lambda: kp.dot(X[0], X[0, 1:]), ValueError, "32 is not 31"),
    (lambda: kp.rope(X, normal(3, 17), normal(3, 17)), ValueError, "17 pairs"),
    (lambda: kp.rope(X, normal(2, 4), normal(2, 4)), ValueError, "does not broadcast"),
    (lambda: kp.rope(X, normal(3, 4), normal(3, 5)), ValueError, "sin has shape"),
    (lambda: kp.attention(X, X, X), ValueError, "q must have shape"),
    (lambda: kp.attention(Q, Q[:, :3], Q[:, :3]), ValueError, "do not divide"),
    (lambda: kp.attention(Q, Q[..., :4], Q), ValueError, "batch and width"),
    (lambda: kp.attention(Q, Q, Q[:, :, :1]), ValueError, "all but width"),
    (lambda: kp.attention(Q, Q, Q, mask=normal(3, 3)), ValueError, "mask has shape"),
    (lambda: kp.attention(Q, Q, Q, mask=np.ones(2, int)), TypeError, "mask must be boolean"),
    (lambda: kp.attention(Q, Q, Q, normal(2, 2)), TypeError, "causal must be True or False"),
    (lambda: kp.attention(Q, Q, Q, lengths=[3]), IndexError, "lengths has 3, outside 0 to 2"),
    (lambda: kp.attention(Q, Q, Q, lengths=[1, 1]), ValueError, "lengths has shape"),
    (lambda: kp.gather_rows(W, [5]), IndexError, "indices has 5"),
    (lambda: kp.gather_rows(W, [0.5]), TypeError, "must hold integers"),
    (lambda: kp.scatter_rows(X, [0, 1], X.copy()), ValueError, "rows has shape"),
    (lambda: kp.scatter_rows(X, [0, 1, -4], X.copy()), IndexError, "indices has -4"),
    (lambda: kp.copy(X, out=np.zeros(X.shape, int)), TypeError, "cannot hold float32"),
    (lambda: kp.cast(X, "flaot"), TypeError, "not a dtype"),
    (lambda: kp.quantize(X, "q40"), ValueError, "did you mean 'q4_0'"),
    (lambda: kp.quantize(normal(2, 33), "q4_0"), ValueError, "multiple of 32 columns"),
    (lambda: kp.quantize(X[0], "q4_0"), ValueError, "needs a matrix"),
    (lambda: kp.quantize(normal(1, 256), "q4_k"), ValueError, "read but not written"),
    (lambda: kp.dequantize(X), TypeError, "needs Weights"),
    (lambda: kp.Weights("q4_0", (1, 32), bytes(17)), ValueError, "take 18 bytes"),
    (lambda: kp.Weights("q4_0", (-1, -32), bytes(18)), ValueError, "rows, columns"),
    (lambda: kp.Weights("q4_0", (1, 32), "text"), TypeError, "must be bytes"),
    (lambda: kp.which("sofmax", X), ValueError, "did you mean 'softmax'"),
    (lambda: kp.set_threads(0), ValueError, "1 to 1024"),
    (lambda: kp.to_device(X, "nowhere"), ValueError, "unknown device"),
]


@pytest.mark.parametrize(("call", "builtin", "cause"), BAD, ids=[row[2] for row in BAD])
def test_bad_input_names_its_cause(call, builtin, cause):
    with pytest.raises(builtin, match=cause) as raised:
        call()
    assert isinstance(raised.value, kp.KernportError)
