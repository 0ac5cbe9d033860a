"""The C export of operators that quantizers leave on 8-bit tensors, against onnxruntime."""

import numpy as np
import pytest

from kernport_onnx.codegen.model import export_model
from tests.helpers import normal
from tests.plugins.onnx.exported import build, results
from tests.plugins.onnx.written import model, onnxruntime

POOL = "MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(q)"
OTHERS = [
    'Resize(q, "", scales)',
    'Resize<mode = "linear">(q, "", scales)',
    "Clip(q, zero)",
    "Concat<axis = 1>(q, q)",
    "Pad(q, pads, zero)",
    "Transpose<perm = [0, 2, 3, 1]>(q)",
    "Gather<axis = 2>(q, one)",
    "DepthToSpace<blocksize = 2>(q)",
    "SpaceToDepth<blocksize = 2>(q)",
    "ReduceMax(q, one)",
    "QLinearMatMul(q, step, zero, matrix, step, zero, step, zero)",
    "QLinearConv<pads = [1, 1, 1, 1]>(q, step, zero, filters, step, zero, step, zero)",
    "QLinearConv<group = 4>(q, step, zero, depthwise, step, zero, step, zero)",
]


@pytest.mark.parametrize(
    ("dtype", "nodes"),
    [
        (np.uint8, [POOL]),
        *(pytest.param(x, [POOL, *OTHERS], marks=pytest.mark.slow) for x in (np.uint8, np.int8)),
    ],
)
def test_operators_between_quantize_and_dequantize(tmp_path, dtype, nodes):
    body = " ".join(
        f"r{at} = {node}  y{at} = DequantizeLinear(r{at}, step, zero)"
        for at, node in enumerate(nodes)
    )
    outputs = ", ".join(f"float[] y{at}" for at in range(len(nodes)))
    message = model(
        f"g (float[1, 4, 6, 8] x) => ({outputs}) {{ q = QuantizeLinear(x, step, zero)  {body} }}",
        step=np.array(1 / 32, np.float32),
        zero=np.array(20, dtype),
        scales=np.float32([1, 1, 2, 2]),
        pads=np.array([0, 0, 1, 1, 0, 0, 1, 2]),
        one=np.array([1]),
        filters=(normal(3, 4, 3, 3) * 4 + 20).astype(dtype),
        depthwise=(normal(4, 1, 3, 3) * 4 + 20).astype(dtype),
        matrix=(normal(8, 5) * 4 + 20).astype(dtype),
    )
    export_model(message, tmp_path)
    build(tmp_path)
    x = normal(1, 4, 6, 8)
    wanted = onnxruntime(message).run(None, {"x": x})
    for node, ours, theirs in zip(nodes, results(tmp_path, [x], wanted), wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs, node)
