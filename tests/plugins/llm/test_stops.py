"""Where an answer ends: stop strings, with special tokens in them, and end tokens."""

import random
from unittest.mock import patch

import pytest

from kernport_llm import Model
from kernport_llm.files import open_checkpoint
from kernport_llm.sampling import Sampler
from kernport_llm.text.stops import until
from tests.plugins.llm.tiny import Tiny


def answer(model, script, **options):
    """What comes of an answer in which the model writes `script` and then its end token."""
    ids = model.tokenize(f"{script}</s>", add_special=False)
    with patch.object(Sampler, "__call__", side_effect=ids):
        pieces = model.generate("hello", **options)
        return "".join(pieces), pieces.reason


@pytest.mark.parametrize(
    ("script", "stop", "text", "reason"),
    [
        ("one<s>two", "<s>", "one", "stop"),
        ("<s>two", "<s>", "", "stop"),
        ("one\ufffd<s>two", "<s>", "one\ufffd", "stop"),
        ("one<s>two<s>user", "<s>user", "onetwo", "stop"),
        ("one<s>two\n<s>", "\n<s>", "onetwo", "stop"),
        ("one<s><s>two", "e<s><s>t", "on", "stop"),
        ("one<s>two", "e<s", "on", "stop"),
        ("one<s>two", "s>t", "one", "stop"),
        ("one<s>two", "etw", "on", "stop"),
        ("one<s>two", ["<s>", "two", "ne"], "o", "stop"),
        ("one\n", "\n</s>", "one", "stop"),
        ("one<s>two", "<s>three", "onetwo", "end"),
        ("one<s>two", ["s", ">", "<s>three"], "onetwo", "end"),
    ],
)
def test_a_stop_string_may_take_in_special_tokens(write, script, stop, text, reason):
    assert answer(Model.load(write(Tiny())), script, stop=stop) == (text, reason)


def test_an_end_token_that_is_ignored_can_still_be_a_stop_string(model):
    assert answer(model, "a<|im_end|>b</s>c", stop="</s>", ignore_eos=True) == ("ab", "stop")


def test_however_the_text_comes_in_pieces(search):
    def check(seed):
        rng = random.Random(seed)
        pieces = rng.choices(["a", "b", "ab", "ba", "aab", "\n"], k=8)
        stop = ["".join(rng.choices("ab\n", k=rng.randint(1, 4))) for _ in range(2)]
        texts = ("".join(pieces[:count]) for count in range(9))
        text = next((text for text in texts if any(each in text for each in stop)), "".join(pieces))
        end = min((text.index(each) for each in stop if each in text), default=None)
        assert "".join(until(stop, pieces)) == text[:end]

    search(check, 300)


@pytest.mark.parametrize(
    ("tokens", "settings", "ends"),
    [
        ("<|fim_prefix|> <|fim_pad|> <|repo_name|> <|file_sep|>", {}, {2, 3, 4}),
        ("<fim_middle> <fim_pad> <reponame>", {}, {2, 3}),
        ("b c d <PAD>", {"fim_pad_token_id": 1, "fim_rep_token_id": 2}, {1, 2}),
        ("b c", {"fim_pre_token_id": 1, "fim_sep_token_id": 2}, {2}),
        ("<EOT> <\uff5cend\u2581of\u2581sentence\uff5c> <turn|>", {}, {1, 2, 3}),
        ("<|end|> <|return|> <|call|>", {}, {2, 3}),
    ],
)
def test_the_end_tokens_of_a_gguf_file(tmp_path, tokens, settings, ends):
    tokens = ["a", *tokens.split()]
    settings = settings | {"tokens": tokens, "token_type": [1] * len(tokens), "eos_token_id": 0}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    path = Tiny().write_gguf(tmp_path / "a.gguf", metadata=metadata)
    assert open_checkpoint(path).end_ids == {0} | ends


def test_an_end_of_turn_that_the_file_calls_normal_is_still_one_token(tmp_path, model):
    metadata = {"tokenizer.ggml.token_type": [3, 3] + [1] * 298}
    unmarked = Model.load(Tiny().write_gguf(tmp_path / "a.gguf", metadata=metadata))
    assert unmarked.tokenize("a<|im_end|>b") == model.tokenize("a<|im_end|>b")
