"""Operators on images, where their right values are plain to see, and their errors."""

import numpy as np
import pytest

import kernport as kp
from tests.helpers import normal
from tests.plugins.onnx.written import assert_agrees, model, onnxruntime, profile_of, session


@pytest.fixture(autouse=True)
def nothing_to_compile():
    with kp.using("fallback"):
        yield


def run(node, x, **constants):
    axes = ", ".join("abcde"[: np.ndim(x)])
    graph = f"g (float[{axes}] x) => (float[] y) {{ y = {node} }}"
    return session(graph, **constants).run(None, {"x": np.float32(x)})[0]


FLOOR = 'nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"'
CORNERS = 'coordinate_transformation_mode = "align_corners"'


@pytest.mark.parametrize(
    ("options", "length", "scale", "wanted"),
    [
        (FLOOR, 9, 1 / 3, [0, 3, 6]),
        (f'mode = "linear", {CORNERS}', 10, 0.7, np.arange(7) * 1.5),
        (f'mode = "cubic", {CORNERS}', 10, 0.7, np.arange(7) * 1.5),
    ],
)
def test_a_scale_is_a_float32(options, length, scale, wanted):
    y = run(f'Resize<{options}>(x, "", scales)', np.arange(length), scales=np.float32([scale]))
    np.testing.assert_allclose(y, wanted, 1e-6)


def test_a_region_that_is_not_cropped_may_be_data():
    graph = "g (float[2] x, float[2] roi) => (float[] y) { y = Resize(x, roi, scales) }"
    resizer, x = session(graph, scales=np.float32([2])), np.float32([3, 5])
    with kp.using("fallback"):
        assert resizer.run(None, {"x": x, "roi": x})[0].tolist() == [3, 3, 5, 5]
        assert "Resize" not in dict(profile_of(resizer, {"x": x, "roi": x}))


def test_the_ratio_of_sizes_is_exact():
    y = run(f'Resize<{FLOOR}>(x, "", "", sizes)', np.arange(14), sizes=np.array([2]))
    assert y.tolist() == [0, 7]


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_pixel_without_weight_has_no_effect(mode):
    node = f'Resize<mode = "{mode}", {CORNERS}>(x, "", "", sizes)'
    assert run(node, [1, np.nan, 3, np.inf, 5], sizes=np.array([3])).tolist() == [1, 3, 5]


def test_each_group_of_a_transposed_convolution_has_its_bias():
    ones, bias = np.ones((2, 1, 1, 1, 1), np.float32), np.float32([10, 20])
    y = run("ConvTranspose<group = 2>(x, w, b)", ones.swapaxes(0, 1), w=ones, b=bias)
    assert y.ravel().tolist() == [11, 21]


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_bicubic_samples_beyond_the_border(padding):
    node = f'GridSample<mode = "cubic", padding_mode = "{padding}">(x, grid)'
    graph = f"g (float[1, 2, 4, 5] x) => (float[1, 2, 6, 6] y) {{ y = {node} }}"
    assert_agrees(onnxruntime, model(graph, grid=normal(1, 6, 6, 2) * 2), {"x": normal(1, 2, 4, 5)})


def test_samples_at_places_that_are_not_finite():
    grid = np.float32([[[[np.inf, 0], [-1e30, 0], [np.nan, 0]]]])
    y = run('GridSample<padding_mode = "border">(x, grid)', [[[[1, 2]]]], grid=grid)
    np.testing.assert_array_equal(y.ravel(), [2, 1, np.nan])


@pytest.mark.parametrize(("stride", "wanted"), [(1, []), (2, [1.5])])
def test_a_window_may_be_wider_than_its_input(stride, wanted):
    y = run(f"AveragePool<kernel_shape = [3], strides = [{stride}]>(x)", [[[1, 2]]])
    assert y.tolist() == [[wanted]]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("AveragePool<kernel_shape = [5, 5]>(x)", "spans 5 does not fit in 2"),
        ("Conv(x, w)", r"does not fit in \(2, 3\)"),
        ("Conv<kernel_shape = [1, 1]>(x, w)", r"its filters are \[5, 5\]"),
        ("MaxPool<kernel_shape = [1]>(x)", "its window has 1 axes"),
        ("MaxPool<kernel_shape = [1, 1], strides = [0, 1]>(x)", "must be positive"),
        ('MaxPool<kernel_shape = [1, 1], auto_pad = "SAME">(x)', "auto_pad"),
        ('Resize<mode = "area">(x)', "area"),
        ("Resize(x)", "either scales or sizes"),
        ("MaxRoiPool<pooled_shape = [1, 1]>(x, box)", "image -1, of a batch of 1"),
    ],
)
def test_an_error_names_the_cause_in_numbers(node, message):
    constants = {"w": normal(1, 1, 5, 5), "box": np.float32([[-1, 0, 0, 1, 1]])}
    with pytest.raises(kp.KernportError, match=message):
        run(node, normal(1, 1, 2, 3), **constants)
