import kernport as kp
from kernport_graph import jit
from tests.helpers import normal
from tests.plugins.graph.passes.checks import constant, operations, optimized

WINOGRAD = 1e-8


def test_a_residual_block_is_its_convolutions():
    first, second, bias = constant(16, 3, 3, 3), constant(16, 16, 3, 3), constant(16)

    def block(x):
        x = kp.max_pool2d(kp.relu(kp.conv2d(x, first, bias, padding=1)), 2)
        return kp.relu(x + kp.conv2d(x, second, bias, padding=1))

    found = operations(block, normal(2, 3, 28, 28), tolerance=WINOGRAD)
    assert found == ["conv2d_nhwc", "pool2d_nhwc", "conv2d_nhwc", "copy"]


def test_gates_and_joins_keep_the_layout():
    wide, depthwise = constant(8, 5, 1, 1), constant(16, 1, 3, 3)

    def network(x, gate):
        y = kp.conv2d(x, wide)
        return kp.conv2d(kp.concat([y, y * gate], 1), depthwise, groups=16).reshape(2, -1)

    calls = optimized(network, normal(2, 5, 6, 7), normal(2, 8, 1, 1))
    assert [call.shape for call in calls[:3]] == [(2, 6, 7, 8), (2, 6, 7, 8), (2, 6, 7, 16)]
    assert [call.operation for call in calls[3:]] == ["conv2d_nhwc", "copy"]


def test_a_constant_vector_keeps_the_layout_for_any_batch():
    weight, slope = constant(8, 8, 1, 1), constant(8, 1, 1)

    def network(x):
        y = kp.conv2d(x, weight)
        return kp.conv2d(kp.maximum(y, y * slope), weight)

    graph = jit(network, varying={"x": {0: "batch"}}).graph(normal(3, 8, 5, 6))
    assert [call.shape[1:] for call in graph.calls] == [(5, 6, 8)] * 3 + [(8, 5, 6)]


def test_an_activation_before_the_sum_stays_before_it():
    weight = constant(8, 8, 1, 1)
    found = operations(lambda x: kp.relu(kp.conv2d(x, weight)) + x, normal(1, 8, 5, 5))
    assert found == ["conv2d_nhwc", "elementwise", "copy"]


def test_filters_that_can_change_or_are_too_few_keep_the_channels_first():
    x, few = normal(1, 8, 5, 5), constant(2, 8, 3, 3)
    assert operations(kp.conv2d, x, normal(8, 8, 3, 3)) == ["conv2d"]
    assert operations(lambda x: kp.conv2d(x, few), x) == ["conv2d"]
