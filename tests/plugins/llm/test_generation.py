"""The generation loop and its cache."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernport as kp
from kernport_llm import Model
from kernport_llm.files import open_checkpoint
from kernport_llm.kv_cache import CachePool
from tests.plugins.llm.tiny import END_OF_TURN, EOS, Tiny

PROMPTS = [[5, 6, 7], [200, 9, 9, 31], [77, 3, 150]]


def greedy(model, ids, count):
    return list(model.generate_ids(ids, max_tokens=count, ignore_eos=True))


@pytest.mark.parametrize(
    ("length", "count"), [(1, 20), (120, 150), (513, 3)], ids=["short", "cache grows", "chunks"]
)
def test_each_greedy_token_is_the_likeliest(model, length, count):
    prompt = np.random.default_rng(0).integers(320, size=length).tolist()
    tokens = greedy(model, prompt, count)
    logits = Tiny().logits(prompt + tokens)[length - 1 : -1]
    assert len(tokens) == count
    # The float16 cache may settle a near tie either way.
    np.testing.assert_allclose(logits[range(count), tokens], logits.max(-1), atol=5e-3)


def test_interleaved_generators_do_not_disturb_each_other(model):
    alone = [greedy(model, prompt, 12) for prompt in PROMPTS]
    runs = [model.generate_ids(prompt, max_tokens=12, ignore_eos=True) for prompt in PROMPTS]
    assert np.transpose(list(zip(*runs, strict=True))).tolist() == alone


def test_threads_do_not_disturb_each_other(model):
    alone = [greedy(model, prompt, 30) for prompt in PROMPTS]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: greedy(model, prompt, 30), PROMPTS * 2)) == alone * 2


def test_an_abandoned_run_leaves_nothing_behind(model):
    expected = greedy(model, PROMPTS[0], 8)
    run = model.generate_ids(list(range(50)))
    next(run)
    run.close()
    assert greedy(model, PROMPTS[0], 8) == expected


def test_an_idle_cache_is_lent_again_and_a_live_one_is_not(model):
    pool = CachePool(model.config, kp.device("cpu"))
    with pool.borrow() as first, pool.borrow() as second:
        assert first.array is not second.array
        assert first.capacity < model.context
        first.ids = [1, 2]
    with pool.borrow() as again:
        assert (again, again.ids) == (first, [])


def test_decoding_replays_one_trace(model, monkeypatch):
    traced, gather_rows = [], kp.gather_rows

    def embed(table, ids):
        traced.append(ids.shape)
        return gather_rows(table, ids)

    monkeypatch.setattr(kp, "gather_rows", embed)
    assert greedy(model, PROMPTS[0], 20) != greedy(model, PROMPTS[2], 20)
    greedy(model, PROMPTS[0], 20)
    # A prompt's length runs directly the first time, and is traced the second.
    assert traced == [(1, 3), (1, 1), (1, 3)]


class Elsewhere(kp.Device):
    """Memory that NumPy cannot see into, with no operations of its own."""

    name = "elsewhere"

    def allocate(self, nbytes):
        return bytearray(b"\xff" * nbytes)  # NaNs, which no result may depend on

    def write(self, memory, offset, data):
        memory[offset : offset + data.size] = data.tobytes()

    def read(self, memory, offset, data):
        data[:] = memory[offset : offset + data.size]


def test_a_cache_on_another_device_gives_the_same_tokens(model, tiny_gguf):
    prompt = list(range(125))  # and 135 more make the cache grow
    with kp.using("fallback"):
        moved = Model(open_checkpoint(tiny_gguf), Elsewhere())
        assert greedy(moved, prompt, 135) == greedy(model, prompt, 135)


@pytest.mark.parametrize("sequences", [1, 2])
def test_a_batch_keeps_its_tokens_when_its_cache_grows(model, sequences):
    prompt = np.random.default_rng(1).integers(320, size=120).tolist()
    answers = model.generate_batch([prompt] * sequences, max_tokens=160, ignore_eos=True)
    assert answers == [greedy(model, prompt, 160)] * sequences


def test_the_prompt_is_read_at_the_call(model):
    prompt = np.array(PROMPTS[0], np.int32)
    run = model.generate_ids(prompt, max_tokens=5, ignore_eos=True)
    prompt[:] = -1
    assert list(run) == greedy(model, PROMPTS[0], 5)


@pytest.mark.parametrize("end", [EOS, END_OF_TURN])
def test_every_end_token_stops_generation(end, write):
    tokens = greedy(Model.load(write(Tiny())), PROMPTS[0], 4)
    assert tokens[3] not in tokens[:3]
    tiny = Tiny()
    tiny.weights["lm_head.weight"][[end, tokens[3]]] = tiny.weights["lm_head.weight"][
        [tokens[3], end]
    ]
    model = Model.load(write(tiny))
    assert list(model.generate_ids(PROMPTS[0])) == tokens[:3]
    assert greedy(model, PROMPTS[0], 4) == [*tokens[:3], end]


def test_generation_stops_when_the_context_is_full(tiny_gguf):
    model = Model.load(tiny_gguf, context=10)
    assert len(greedy(model, PROMPTS[0], None)) == len(greedy(model, PROMPTS[0], 99)) == 7
    assert greedy(model, PROMPTS[0], 0) == []
    assert len(model.logits([5] * 10)) == 10
    with pytest.raises(kp.InvalidArgument, match="10 tokens, and the context of 10"):
        model.generate_ids([5] * 10)
    with pytest.raises(kp.InvalidArgument, match="11 tokens, and the context of 10"):
        model.logits([5] * 11)


def test_a_seed_repeats_a_sample(model):
    def sample(seed):
        return list(model.generate_ids([5], max_tokens=20, temperature=1, top_p=0.9, seed=seed))

    assert sample(1) == sample(1) != sample(2)


def test_generate_and_chat_yield_the_text_of_their_ids(model):
    options = {"max_tokens": 30, "ignore_eos": True}
    tokenizer, messages = model.tokenizer, [{"role": "user", "content": "hello"}]
    for pieces, ids in [
        (model.generate("hello", **options), model.tokenize("hello")),
        (model.chat(messages, **options), tokenizer.encode_chat(messages)),
    ]:
        assert "".join(pieces) == tokenizer.decode(greedy(model, ids, 30)) != ""


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([], kp.InvalidArgument, "empty"),
        ([1, 320], kp.InvalidArgument, "320 is not in the vocabulary"),
        ([-1], kp.InvalidArgument, "-1 is not in the vocabulary"),
        ([2**32 + 1], kp.InvalidArgument, "not in the vocabulary"),
        ([[1, 2]], kp.ShapeError, "flat"),
        ([[1], [2, 3]], kp.ShapeError, "flat"),
        ([1.0], kp.DTypeError, "integers"),
        ("hello", kp.DTypeError, "tokenize"),
    ],
)
def test_bad_ids_are_refused_at_the_call(model, ids, error, message):
    for method in (model.generate_ids, model.logits):
        with pytest.raises(error, match=message):
            method(ids)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", -1),
        ("max_tokens", 2.5),
        ("temperature", -0.1),
        ("temperature", float("nan")),
        ("temperature", "1"),
        ("top_k", -1),
        ("top_p", -0.5),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("stop", ""),
        ("stop", [1]),
        ("top_p", 1.5),
        ("seed", -1),
    ],
)
def test_bad_options_are_refused_at_the_call(model, name, value):
    with pytest.raises(kp.InvalidArgument, match=name):
        model.generate("hello", **{name: value})


def test_an_unknown_option_is_named(model):
    with pytest.raises(kp.DTypeError, match="did you mean 'temperature'"):
        model.generate("hello", temprature=1)
    with pytest.raises(kp.DTypeError, match="stop applies to text"):
        model.generate_ids([5], stop="a")


def test_the_models_own_sampling_fills_in_for_what_a_call_leaves_out(model, tmp_path):
    theirs = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}
    folder = Tiny().write_folder(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps(theirs | {"do_sample": True}))
    tuned = Model.load(folder)

    def sample(model, **options):
        return list(model.generate_ids([5], max_tokens=20, seed=0, ignore_eos=True, **options))

    assert sample(tuned) == sample(tuned, top_k=None) == sample(model, **theirs) != sample(model)
    assert sample(tuned, top_k=0) == sample(model, **theirs | {"top_k": 0}) != sample(tuned)
    assert sample(tuned, temperature=0, repetition_penalty=1) == sample(model)


def test_rules_of_generation_that_are_not_applied_are_named(tmp_path, caplog):
    path = Tiny().write_folder(tmp_path) / "generation_config.json"
    idle = {"num_beams": 1, "min_length": 0, "bad_words_ids": None, "typical_p": 0.5}
    path.write_text(json.dumps(idle))
    Model.load(tmp_path)
    assert not caplog.text
    path.write_text(json.dumps(idle | {"suppress_tokens": [0], "no_repeat_ngram_size": 3}))
    Model.load(tmp_path)
    assert "sets no_repeat_ngram_size, suppress_tokens, which" in caplog.text


def test_text_ends_before_the_first_stop_string(model):
    options = {"max_tokens": 40, "ignore_eos": True}
    whole = "".join(model.generate("hello", **options))
    for at in range(0, len(whole) - 3, 3):
        stop = [whole[at : at + 3], whole[-2:] + "never comes"]
        answer = model.generate("hello", stop=stop, **options)
        assert "".join(answer) == whole[: whole.index(stop[0])]
        assert answer.reason == "stop"
    assert "".join(model.generate("hello", stop=stop[1], **options)) == whole


def test_an_answer_says_why_it_ended(tiny_gguf):
    model = Model.load(tiny_gguf, context=12)

    def reason(**options):
        answer = model.generate("hello", **options)
        assert answer.reason is None
        list(answer)
        assert next(answer, None) is None
        return answer.reason, answer.prompt_tokens + len(answer.seconds)

    prompt = model.tokenize("hello")
    assert reason(max_tokens=2, ignore_eos=True) == ("max_tokens", len(prompt) + 2)
    assert reason(ignore_eos=True) == ("context", 12)
    model.end_ids = frozenset(greedy(model, prompt, 1))
    assert reason() == ("end", len(prompt))


def test_text_far_beyond_the_context_is_refused_unread(model):
    with pytest.raises(kp.InvalidArgument, match=r"12000000 characters.*context of 2048"):
        model.generate("hello world " * 1_000_000)


def test_damaged_weights_give_an_error_and_no_text(tmp_path):
    tiny = Tiny()
    tiny.weights["model.layers.1.mlp.up_proj.weight"][3, 3] = np.nan
    with pytest.raises(kp.FormatError, match="not finite"):
        next(Model.load(tiny.write_gguf(tmp_path / "nan.gguf")).generate_ids([5]))
