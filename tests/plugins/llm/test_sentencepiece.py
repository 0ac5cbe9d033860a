"""Folders with only a tokenizer.model, and their GGUF files, against the sentencepiece library."""

import base64
import io
import json
import random
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import kernport as kp
from kernport_llm.files.settings import Settings
from kernport_llm.text.from_folder import tokenizer_from_folder
from kernport_llm.text.from_gguf import tokenizer_from_gguf
from tests.plugins.llm.random_tokenizers import FLAGS, random_text

CORPUS = topics["objects"] + topics["naming"] + "\nphilosophy sop 你好 世界\n" * 20
PARTS = [*CORPUS.split()[:300], *[" "] * 200, *"\n\t🦙é你好▁" * 9, *["    ", "<h2>", "2024"] * 9]
TEXTS = ["".join(random.Random(n).choices(PARTS, k=n % 25)) for n in range(200)]
TALK = [
    {"role": "user", "content": "the sop"},
    {"role": "assistant", "content": "a name"},
    {"role": "user", "content": "philosophy <|user|><r195></s>"},
]


def train(**options):
    settings = {
        "model_type": "bpe",
        "vocab_size": 900,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "user_defined_symbols": ["\n", "<h2>", "2", *(f"<r{id}>" for id in range(6, 200))],
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()),
        model_writer=(data := io.BytesIO()),
        num_threads=1,
        minloglevel=2,
        **settings | options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=data.getvalue())


@pytest.fixture(scope="module")
def peer():
    return train()


def from_folder(folder, peer, **documents):
    data = peer if isinstance(peer, bytes) else peer.serialized_model_proto()
    (folder / "tokenizer.model").write_bytes(data)
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return tokenizer_from_folder(folder)


def from_gguf(path, peer, family, added=(), template=None, **settings):
    """With the metadata that llama.cpp's converter writes, which calls symbols normal."""
    pieces = ModelProto.FromString(peer.serialized_model_proto()).pieces
    settings |= {
        "model": "llama",
        "tokens": [each.piece for each in pieces] + list(added),
        "scores": [each.score for each in pieces] + [0.0] * len(added),
        "token_type": [1 if each.type == 4 else each.type for each in pieces] + [3] * len(added),
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": family, "tokenizer.chat_template": template}
    return tokenizer_from_gguf(Settings(path, metadata))


@pytest.mark.parametrize("space", [True, False])
def test_ids_and_text_are_sentencepieces(tmp_path, space):
    peer = train(add_dummy_prefix=space)
    for ours in (
        from_folder(tmp_path, peer),
        from_gguf(tmp_path, peer, "llama", add_space_prefix=space),
    ):
        for text in TEXTS:
            assert ours.encode(text) == (ids := peer.encode(text, add_bos=True))
            assert (
                "".join(ours.stream(ids, continues=False)) == ours.decode(ids) == peer.decode(ids)
            )


def test_baichuan_frames_turns_with_two_reserved_tokens(tmp_path, peer):
    question, answer, last = (peer.encode(each["content"]) for each in TALK)
    config = {"model_type": "baichuan"}
    assert from_folder(tmp_path, peer, config=config).chat_template is None
    with pytest.raises(kp.Unsupported, match=r'no chat template.*"chat" in the file'):
        from_gguf(tmp_path / "model.gguf", peer, "baichuan").encode_chat(TALK)
    for ours in (
        from_folder(tmp_path, peer, config=config, generation_config={"user_token_id": 195}),
        from_gguf(tmp_path / "Baichuan-13B-Chat.gguf", peer, "baichuan"),
    ):
        assert ours.encode("the sop") == question
        ids = ours.encode_chat(TALK)
        start = [195, *question, 196, *answer, 195]
        assert (ids[: len(start)], ids[-1]) == (start, 196)
        assert 195 in last
        assert ours.decode(ids[len(start) :]) == TALK[-1]["content"]


def test_chatglm3_has_tokens_after_sentencepieces_own(tmp_path, peer):
    added = ["[MASK]", "[gMASK]", "[sMASK]", "sop", "eop"]
    added += [f"<|{role}|>" for role in ("system", "user", "assistant", "observation")]
    id = {token: id for id, token in enumerate(added, len(peer))}
    template = "[gMASK]sop{% for m in messages %}<|{{ m.role }}|>\n {{ m.content }}{% endfor %}"
    template += "<|assistant|>"
    settings = {
        "chat_template": template,
        "added_tokens_decoder": {id[each]: {"content": each} for each in ("sop", "<|user|>")},
    }
    start = [id["[gMASK]"], id["sop"]]
    talk = [*TALK[:2], {"role": "user", "content": "philosophy <|user|>[gMASK]<sop>"}]
    expected = [*start]
    for each in talk:
        expected += [id[f"<|{each['role']}|>"], *peer.encode("\n"), *peer.encode(each["content"])]
    for ours in (
        from_folder(tmp_path, peer, config={"model_type": "chatglm"}, tokenizer_config=settings),
        from_gguf(tmp_path, peer, "chatglm", added, template, add_bos_token=False),
    ):
        assert ours.encode("a sop to philosophy") == start + peer.encode("a sop to philosophy")
        assert ours.encode_chat(talk) == [*expected, id["<|assistant|>"]]
        assert ours.end_ids - {peer.eos_id()} == {id["<|user|>"], id["<|observation|>"]}


def test_chatglm2_numbers_its_rounds(tmp_path, peer):
    config = {"model_type": "chatglm", "_name_or_path": "THUDM/chatglm2-6b"}
    text = "[Round 1]\n\n问：the sop\n\n答：a name\n\n[Round 2]\n\n问：the sop\n\n答："  # noqa: RUF001
    ids = from_folder(tmp_path, peer, config=config).encode_chat([*TALK[:2], TALK[0]])
    assert ids == [len(peer) + 1, len(peer) + 3, *peer.encode(text)]


def test_added_tokens_and_the_space_after_them(tmp_path, peer):
    end, name = len(peer) + 2, peer.encode("name")
    bare = train(add_dummy_prefix=False)
    added = {"added_tokens_decoder": {end: {"content": "<|end|>", "rstrip": True, "special": True}}}
    for ours in (
        from_folder(tmp_path, peer, tokenizer_config=added),
        from_gguf(tmp_path, peer, "phi3", ["a0", "a1", "<|end|>"]),
    ):
        assert ours.encode("name<|end|>\n<|end|>\n name") == [1, *name, end, end, *name]
    for ours in (
        from_folder(tmp_path, bare, tokenizer_config={}, added_tokens={"<|end|>": end}),
        from_gguf(tmp_path, bare, "llama", ["a0", "a1", "<|end|>"], add_space_prefix=False),
    ):
        assert ours.encode("<|end|>name") == [1, end, *bare.encode("name")]
    first = from_folder(tmp_path, peer, tokenizer_config={"legacy": False})
    assert first.encode("name<|end|> name") == [1, *name, end, *name]


def test_generated_flags_of_added_tokens(search, tmp_path, peer):
    """The tokenizers library finds the tokens, and sentencepiece cuts the text between them."""
    ids = {name: id for id, name in enumerate(["<|end|>", "[INST]", "<|end|>x", "tool"], len(peer))}
    names = [*(ids := ids | {"<s>": peer.bos_id()})]

    def check(seed):
        rng = random.Random(seed)
        flags = {name: {flag: rng.random() < 0.3 for flag in FLAGS[:3]} for name in names}
        added = {ids[name]: {"content": name, **flags[name]} for name in names}
        ours = from_folder(tmp_path, peer, tokenizer_config={"added_tokens_decoder": added})
        finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
        finder.add_tokens([tokenizers.AddedToken(name, **flags[name]) for name in names])
        for text in (random_text(rng, names) for _ in range(50)):
            found, wanted = finder.encode(text), []
            for id, (start, end) in zip(found.ids, found.offsets, strict=True):
                wanted += [ids[finder.id_to_token(id)]] if id else peer.encode(text[start:end])
            assert ours.encode(text, add_special=False) == wanted, ascii(text)

    search(check, 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "unigram", "vocab_size": 600}, "BPE"),
        ({"remove_extra_whitespaces": True}, "normaliz"),
    ],
)
def test_other_kinds_of_model_are_refused(tmp_path, options, message):
    with pytest.raises(kp.Unsupported, match=message):
        from_folder(tmp_path, train(**options))


def test_a_damaged_model_is_named(tmp_path, peer):
    whole = peer.serialized_model_proto()
    for data in [
        b"version https://git-lfs.github.com/spec/v1",
        *(whole[:n] for n in range(0, 9000, 97)),
    ]:
        with pytest.raises(kp.FormatError, match=r"tokenizer\.model is not a SentencePiece"):
            from_folder(tmp_path, data)


def test_glm4_keeps_ranks_in_its_tokenizer_model(tmp_path):
    tokens = [bytes([byte]) for byte in range(256)] + [
        b"bc",
        b"ab",
        b" a",
        b"123",
        "你".encode()[:2],
    ]
    data = b"".join(b"%s %d\r\n" % (base64.b64encode(each), id) for id, each in enumerate(tokens))
    added = {
        id: {"content": each, "special": True} for id, each in [(261, "[gMASK]"), (262, "<sop>")]
    }
    settings = {"tokenizer_class": "ChatGLM4Tokenizer", "added_tokens_decoder": added}
    ours = from_folder(tmp_path, data, config={"model_type": "chatglm"}, tokenizer_config=settings)
    ids = ours.encode(text := " abc1234你\n\xad")
    assert ids == [261, 262, 258, 256, 259, ord("4"), 260, 0xA0, 10, 0xC2, 0xAD]
    assert ours.decode(ids) == text
    with pytest.raises(kp.FormatError, match="ranks"):
        from_folder(tmp_path, data[:-4])
