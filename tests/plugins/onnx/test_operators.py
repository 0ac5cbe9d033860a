"""What the node cases leave out: sizes that vary, constant operands, and old opsets."""

import numpy as np
import pytest

import kernport as kp
from tests.helpers import normal
from tests.plugins.onnx.written import (
    assert_agrees,
    model,
    onnxruntime,
    profile_of,
    reference,
    reference_operators,
)

CONSTANTS = {
    "w": normal(6, 4, 3, 3),
    "halves": normal(4, 2, 3, 2),
    "row": normal(6, 4, 3),
    "matrix": normal(4, 5),
    "bytes": (normal(4, 5) * 40).astype(np.int8),
    "zeros": np.int8([3, -2, 0, 7, 1]),
    "v": normal(4),
    "positive": abs(normal(4, seed=1)),
    "step": np.array(0.03, np.float32),
    "thousand": np.array(1000, np.float32),
    "middle": np.array(120, np.uint8),
    "none": np.float32([]),
    "twice": np.float32([1, 1, 2, 2]),
    "uneven": np.float32([1, 1, 1.5, 0.75]),
    "sized": np.array([9, 4]),
    "pads": np.array([0, 0, 1, 2, 0, 1, 2, 1]),
    "crops": np.array([0, 0, -1, 2, 0, 1, 2, -1]),
    "repeats": np.array([2, 1, 1, 3]),
    "second": np.array(1),
    "far": np.array([-(2**63) + 1]),
    "end": np.array([2**63 - 1]),
    **{
        name: np.array([n])
        for name, n in {"zero": 0, "one": 1, "two": 2, "three": 3, "last": -1}.items()
    },
}

#: Each makes y from x, whose shape is (n, 4, h, w).
CURRENT = [
    'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 3]>(x, w)',
    "y = Conv<group = 2, dilations = [2, 1], pads = [1, 0, 2, 3]>(x, halves, v)",
    "flat = ReduceMax<keepdims = 0>(x, two)  y = Conv<pads = [1, 2]>(flat, row)",
    "y = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 0]>(x, halves)",
    "y = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0], ceil_mode = 1>(x)",
    "y = AveragePool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1>(x)",
    "y = BatchNormalization(x, v, positive, v, positive)",
    "y = InstanceNormalization(x, v, positive)",
    "y = GroupNormalization<num_groups = 2>(x, v, positive)",
    'y = Resize<nearest_mode = "floor",'
    ' coordinate_transformation_mode = "asymmetric">(x, "", twice)',
    'y = Resize<mode = "linear">(x, none, uneven)',
    'y = Resize<mode = "linear", axes = [2, 3],'
    ' coordinate_transformation_mode = "align_corners">(x, "", "", sized)',
    'y = Resize<axes = [3, 2]>(x, "", "", sized)',
    'y = Pad<mode = "reflect">(x, pads)',
    "y = Pad(x, pads, step)",
    "y = CumSum<exclusive = 1, reverse = 1>(x, second)",
    "whole = Cast<to = 7>(x)  signs = Sign(whole)  y = CumSum(signs, second)",
    "y = Tile(x, repeats)",
    "y = Slice(x, last, far, three, last)",
    "y = Slice(x, one, end, two, two)",
    "y, rest = Split<axis = 3, num_outputs = 2>(x)",
    "y = Trilu<upper = 0>(x, one)",
    "y, places = TopK<largest = 0>(x, two)",
    "places = ArgMin<axis = 2, select_last_index = 1>(x)  y = GatherElements<axis = 2>(x, places)",
    'y = Einsum<equation = "nchw,cd->wdnh">(x, matrix)',
    'y = Einsum<equation = "nchw,ncvw->nchv">(x, x)',
    "y = DepthToSpace<blocksize = 2>(x)",
    "size = Shape(x)  count = Cast<to = 1>(size)  share = ReduceSum(count)  y = Div(x, share)",
    "size = Shape<start = 3>(x)  half = Div(size, two)  y = Slice(x, zero, half, three)",
    "size = Shape(x)  wide = Mul(size, three)  y = Mod(wide, two)",
    "size = Shape(x)  ones = ConstantOfShape<value = float[1] {1}>(size)  y = Sub(ones, x)",
    "parts = SplitToSequence<axis = 1, keepdims = 0>(x)  fewer = SequenceErase(parts, second)"
    "  y = ConcatFromSequence<axis = -1, new_axis = 1>(fewer)",
    "q = QuantizeLinear(x, step, middle)  y = DequantizeLinear(q, step, middle)",
    "turned = Transpose<perm = [0, 2, 3, 1]>(x)  q = QuantizeLinear(turned, step, middle)"
    "  y = MatMulInteger(q, bytes, middle, zeros)",
]

#: The reference knows only the newest meaning of some of these.
OLD = [
    (21, "y = Pad(x, crops)"),
    (21, "top, y = MaxPool<kernel_shape = [3, 2], pads = [1, 0, 1, 1]>(x)"),
    (21, "top, y = MaxPool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1>(x)"),
    (21, 'y = ConvTranspose<strides = [2, 2], auto_pad = "SAME_UPPER">(x, halves)'),
    (21, "large = Mul(x, thousand)  y = ReduceLogSumExp(large, one)"),
    (
        21,
        "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1],"
        " ceil_mode = 1, count_include_pad = 1>(x)",
    ),
    (
        21,
        "deep = Unsqueeze(x, one)"
        "  y = MaxPool<kernel_shape = [3, 2, 3], pads = [1, 1, 1, 1, 0, 1]>(deep)",
    ),
    (11, 'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, none, twice)'),
    (17, "rows = Flatten(x)  y = STFT(rows, second, v)"),
    (7, 'y = Upsample<mode = "nearest", scales = [1.0, 1.0, 2.0, 3.0]>(x)'),
    (7, 'y = Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]>(x)'),
    (9, 'y = Upsample<mode = "linear">(x, twice)'),
    (10, 'y = Resize<mode = "linear">(x, uneven)'),
    (10, 'y = Resize<mode = "nearest">(x, uneven)'),
    (7, "y = BatchNormalization<spatial = 1>(x, v, positive, v, positive)"),
    (7, "y = Softmax(x)"),
    (12, "y = LogSoftmax<axis = 2>(x)"),
    (11, "y = Hardmax<axis = 2>(x)"),
    (9, "y = Slice<starts = [1, -3], ends = [1000, -1], axes = [2, 3]>(x)"),
    (9, "y = Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 2.0>(x)"),
    (9, "y = Clip<min = -0.5>(x)"),
    (9, "y, places = TopK<k = 2>(x)"),
    (9, "y = Dropout<ratio = 0.3>(x)"),
    (11, "y, rest = Split<axis = 1, split = [1, 3]>(x)"),
    (
        11,
        "sum = ReduceSum<axes = [1, -1]>(x)  less = Squeeze<axes = [1]>(sum)"
        "  y = Unsqueeze<axes = [0, -1]>(less)",
    ),
]

FEEDS = [
    {"x": normal(*shape)} for shape in [(2, 4, 7, 9), (3, 4, 8, 6), (1, 4, 6, 8), (2, 4, 9, 7)]
]


def check(peer, nodes, opset=21):
    used = {name: x for name, x in CONSTANTS.items() if name in nodes}
    message = model(f"g (float[n, 4, h, w] x) => (float[] y) {{ {nodes} }}", opset, **used)
    message.graph.output[0].ClearField("type")
    assert not reference_operators(assert_agrees(peer, message, *FEEDS), FEEDS[0])


@pytest.mark.parametrize("nodes", CURRENT)
def test_a_lowering_agrees_with_the_reference(nodes):
    with kp.using("fallback"):  # Which has nothing to compile.
        check(reference, nodes)


@pytest.mark.slow
@pytest.mark.parametrize(("opset", "nodes"), [(21, nodes) for nodes in CURRENT] + OLD)
def test_a_lowering_agrees_with_onnxruntime(opset, nodes):
    check(onnxruntime, nodes, opset)


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("options", ['direction = "bidirectional"', 'direction = "reverse"', ""])
def test_recurrent_layers_heed_lengths_clipping_and_activations(operator, gates, options):
    sides = 1 + ("bi" in options)
    names = ", ".join(['"HardSigmoid"', '"Relu"', '"Tanh"'][: max(gates - 1, 1)])
    unusual = (
        f"clip = 0.5, activations = [{names}], activation_alpha = [0.3], activation_beta = [0.4]"
    )
    message = model(
        "g (float[t, n, 4] x, int32[n] lengths) => (float[] y, float[] h) {"
        f" y, h = {operator}<hidden_size = 3, {options or unusual}>(x, w, r, b, lengths) }}",
        w=normal(sides, gates * 3, 4),
        r=normal(sides, gates * 3, 3, seed=1),
        b=normal(sides, gates * 6),
    )
    sizes = [5, 2], [1, 3, 2], [1]
    feeds = [{"x": normal(max(each), len(each), 4), "lengths": np.int32(each)} for each in sizes]
    with kp.using("fallback"):
        assert_agrees(onnxruntime, message, *feeds)


@pytest.mark.parametrize("limit", [0, 5])
def test_a_range_that_depends_on_data_is_one_call(limit):
    message = model(
        "g (int64 n) => (int64[k] y) { y = Range(step, n, step) }", step=CONSTANTS["second"]
    )
    feeds = {"n": np.array(limit)}
    assert profile_of(assert_agrees(reference, message, feeds), feeds) == {
        ("host Range", "fallback")
    }


@pytest.mark.parametrize("opset", [10, 13, 16])
def test_regions_are_aligned_as_their_opset_says(opset):
    text = "g (float[n, 4, h, w] x) => (float[1, 4, 1, 1] y) { y = RoiAlign(x, box, image) }"
    message = model(text, opset, box=np.float32([[1, 1, 4, 5]]), image=np.array([0]))
    assert_agrees(onnxruntime, message, FEEDS[0])
