"""Work that is shared between sequences, or between runs, must not show in the results."""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import kernport as kp
from kernport_llm import Model
from tests.core.stand_in import StandIn
from tests.helpers import kernport
from tests.plugins.llm.tiny import Tiny


def prompts(*lengths):
    return [np.random.default_rng(n).integers(3, 320, n).tolist() for n in lengths]


def tokens_read(model, ids, **options):
    """The answer, and how many tokens each pass took."""
    with patch.object(model._runner, "feed", wraps=model._runner.feed) as feed:
        answer = list(model.generate_ids(ids, ignore_eos=True, **options))
    return answer, [call.args[1].size for call in feed.call_args_list]


@pytest.mark.parametrize("format", ["f16", "q4_0", "q5_1"])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0, "seed": 3}], ids=["greedy", "sampled"]
)
def test_a_batch_gives_each_sequence_what_it_would_get_alone(tmp_path, format, options):
    path = Tiny(context=300).write_gguf(tmp_path / "tiny.gguf", format)
    batch = prompts(1, 250, 7, 290, *range(30, 45))
    alone = [list(Model.load(path).generate_ids(ids, max_tokens=40, **options)) for ids in batch]
    assert len({len(answer) for answer in alone}) > 1
    assert Model.load(path).generate_batch(batch, max_tokens=40, **options) == alone


def test_a_batch_outgrows_its_cache(model):
    batch, options = prompts(100, 3), {"max_tokens": 200, "ignore_eos": True}
    assert model.generate_batch(batch, **options) == [
        list(model.generate_ids(ids, **options)) for ids in batch
    ]


def test_a_batch_may_be_empty_or_ask_for_nothing_and_is_checked_first(model):
    assert model.generate_batch([]) == []
    assert model.generate_batch(prompts(3, 4), max_tokens=0) == [[], []]
    with pytest.raises(kp.OutOfRange):
        model.generate_batch([[1], [999]])


def test_a_shared_prefix_is_read_once(model, tiny_gguf):
    (first,) = prompts(60)
    answer, _ = tokens_read(model, first, max_tokens=5)
    for ids, unread in (first + answer + [9, 9], 3), ([*first[:40], 5, 6, 7], 3), (first[:20], 1):
        found, passes = tokens_read(model, ids, max_tokens=5)
        assert passes == [unread, 1, 1, 1, 1]
        assert found == tokens_read(Model.load(tiny_gguf), ids, max_tokens=5)[0]


def test_the_same_prompt_is_not_read_again_unless_the_backends_change(model):
    (ids,) = prompts(60)
    answer, _ = tokens_read(model, ids, max_tokens=3)
    assert tokens_read(model, ids, max_tokens=3) == (answer, [1, 1])
    with kp.using("fallback"):
        assert tokens_read(model, ids, max_tokens=3) == (answer, [60, 1, 1])


def test_an_interrupted_prompt_leaves_nothing_stale(model, tiny_gguf):
    first, other = prompts(60, 50)
    answer, _ = tokens_read(model, first, max_tokens=4)
    with (
        patch.object(kp, "swiglu", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        next(model.generate_ids(other))
    assert tokens_read(model, first, max_tokens=4) == (answer, [60, 1, 1, 1])


def test_on_a_device_each_step_is_one_replay(model, tiny_gguf):
    batch, options = prompts(9, 20), {"max_tokens": 6, "ignore_eos": True}
    with kp.using(backend := StandIn()):
        on_device = Model.load(tiny_gguf, device=backend.device)
        answer = list(on_device.generate_ids(batch[0], **options))
        assert backend.replays == 6
        together = on_device.generate_batch(batch, **options)
    assert [answer, together[1]] == together == model.generate_batch(batch, **options)


@pytest.mark.parametrize("room", [True, False])
def test_a_model_goes_to_a_device_that_has_room_for_it(tiny_gguf, room):
    with (
        kp.using(backend := StandIn()),
        patch.object(type(backend.device), "has_room", return_value=room) as has_room,
    ):
        assert Model.load(tiny_gguf, device="cpu").device is kp.device("cpu")
        assert (Model.load(tiny_gguf).device is backend.device) == room
        Model.load(tiny_gguf, quantize="f16")
    (whole,), (half,) = (call.args for call in has_room.call_args_list)
    assert whole == 2 * half == sum(array.nbytes for array in Tiny().weights.values())


def test_an_answer_that_is_dropped_hands_its_cache_on(model):
    next(model.generate("hello world", ignore_eos=True))
    assert tokens_read(model, model.tokenize("hello world"), max_tokens=1)[1] == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_packed_weights_give_their_mapped_pages_back(tmp_path):
    path = Tiny(width=512, feed_forward_width=2048).write_gguf(tmp_path / "wide.gguf")
    (model := Model.load(path)).logits([1, 2])
    mapping = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    resident_bytes = int(mapping.partition("Rss:")[2].split()[0]) * 1024
    assert model.context
    assert resident_bytes < path.stat().st_size / 5


def test_the_command_prints_a_profile(tiny_gguf):
    table = kernport("generate", tiny_gguf, "hello", "--max-tokens=3", "--profile").stderr
    assert "of roof" in table
    assert any(line.startswith("shared_linear f32") for line in table.splitlines())
