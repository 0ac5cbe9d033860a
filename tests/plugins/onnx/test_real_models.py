from unittest.mock import patch

import numpy as np
import pytest

from benchmarks import onnx_zoo as zoo
from kernport_onnx import InferenceSession, importer, reference
from tests.helpers import nmse
from tests.plugins.onnx.written import onnxruntime, profile_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # The exporter has many.


@pytest.fixture(autouse=True)
def without_the_reference():
    with patch.object(reference, "apply", side_effect=AssertionError):
        yield


def sessions(name):
    return InferenceSession(path := zoo.model_path(name)), onnxruntime(path)


def worst(ours, theirs, feeds):
    return max(map(nmse, ours.run(None, feeds), theirs.run(None, feeds)))


@pytest.mark.parametrize("name", ["minilm", "resnet18", "resnet50", "depthwise", "vit"])
def test_a_model_agrees_with_onnxruntime_on_native_kernels(name):
    ours, theirs = sessions(name)
    for size in (1, 16), (2, 37):
        assert worst(ours, theirs, feeds := zoo.feeds(name, *size)) < 1e-8
    assert not [call for call in profile_of(ours, feeds) if call[1] == "fallback"]


def test_the_int8_model_agrees_but_for_flipped_roundings():
    """A last bit can flip the rounding of an activation, and later layers then flip many."""
    ours, theirs = sessions("minilm-int8")
    exact = onnxruntime(zoo.model_path("minilm"))
    trials = [zoo.feeds("minilm", length=4, seed=seed) for seed in range(9)]
    assert np.median([worst(ours, theirs, feeds) for feeds in trials]) < 1e-8
    feeds = zoo.feeds("minilm", 2, 64)
    assert worst(ours, exact, feeds) < 1.5 * worst(theirs, exact, feeds)
    assert not [call for call in profile_of(ours, feeds) if call[1] == "fallback"]


def test_decoding_with_a_growing_cache_is_traced_only_at_its_start():
    ours, theirs = sessions("distilgpt2")
    assert worst(ours, theirs, zoo.feeds("distilgpt2", 2, 9, past=3)) < 1e-8
    feeds, traces = zoo.feeds("distilgpt2", length=12), []
    with patch.object(importer, "evaluate", wraps=importer.evaluate) as spy:
        for _ in range(8):
            assert worst(ours, theirs, feeds) < 1e-8
            feeds = zoo.next_feeds(ours.run(None, feeds))
            traces.append(spy.call_count)
    assert traces[1] == traces[-1]
    assert not [call for call in profile_of(ours, feeds) if call[1] == "fallback"]
