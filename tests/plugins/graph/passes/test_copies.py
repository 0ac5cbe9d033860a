import numpy as np
import pytest

import kernport as kp
from kernport.dispatch import reshape
from kernport_graph.graph import Tensor
from kernport_graph.passes.copies import read_through_copies, write_through_copies
from kernport_graph.passes.views import NoSuchView, through
from tests.helpers import backend_names, normal
from tests.plugins.graph.passes.checks import operations

X = normal(4, 6)


def random_view(rng, x):
    for _ in range(rng.integers(1, 4)):
        x = x.transpose(rng.permutation(x.ndim).tolist())
        x = x[:: rng.choice([1, 1, 2, -1])][rng.integers(2) * (len(x) > 2) :]
    return x


def test_a_view_of_a_copy_is_found_in_its_source():
    found = 0
    for seed in range(400):
        source = random_view(np.random.default_rng(seed), np.arange(144).reshape(4, 6, 6))
        shape = [source.shape, (source.size,), (-1, source.shape[-1]), (len(source), -1)][seed % 4]
        whole = Tensor.new(source.shape, source.dtype)
        wanted, view = (
            random_view(np.random.default_rng([seed, 1]), x.reshape(shape))
            for x in (source.copy(), whole)
        )
        try:
            np.testing.assert_array_equal(through(view, whole, source), wanted)
            found += 1
        except NoSuchView:
            assert seed % 4, "a view with the source's own axes can always be found"
    assert found > 150


def test_readers_go_to_the_source_of_a_copy():
    function = lambda x: kp.softmax(kp.concat([kp.transpose(x)])[1:, ::2])  # noqa: E731
    assert operations(function, X, passes=[read_through_copies]) == ["softmax"]


def test_a_copy_stays_if_its_source_changes():
    def function(x):
        old = kp.copy(x)
        x[0] = 0
        return kp.softmax(old)

    assert operations(function, X) == ["copy", "copy", "softmax"]


def test_a_result_is_written_straight_to_an_argument():
    def function(x, y):
        y[...] = kp.softmax(x)

    assert operations(function, X, X, passes=[write_through_copies]) == ["softmax"]


def test_but_not_over_what_it_is_made_from():
    def function(x):
        x[...] = kp.softmax(x[::-1]) * 2

    assert operations(function, X) == ["softmax", "elementwise"]


def test_the_parts_of_a_concat_are_made_in_place():
    def function(x):
        first = kp.softmax(x)
        return kp.concat([kp.concat([first, kp.rms_norm(first)]), x, first])

    assert operations(function, X) == ["softmax", "rms_norm", "copy", "copy"]


def test_parts_that_would_have_gaps_are_not():
    assert operations(lambda x: kp.concat([kp.softmax(x), x], 1), X) == ["softmax", "concat"]


@pytest.mark.parametrize("name", backend_names())
@pytest.mark.parametrize("tokens", [2, 70])
def test_heads_are_split_and_joined_without_a_copy(name, tokens):
    def function(x):
        heads = kp.transpose(x.reshape(2, tokens, 3, 8), (0, 2, 1, 3))
        return reshape(kp.attention(heads, heads, heads).swapaxes(1, 2), x.shape)

    with kp.using(name):
        assert operations(function, normal(2, tokens, 24)) == ["attention"]
