"""A folder, its GGUF file and the tokenizers library agree, on generated tokenizers and texts."""

import json
import random
import re
from itertools import takewhile
from pathlib import Path

import huggingface_hub
import pytest
import tokenizers

import kernport as kp
from kernport_llm.files import open_checkpoint
from kernport_llm.quantize import quantize_model
from tests import llama_cpp
from tests.plugins.llm.random_tokenizers import (
    MOST_TOKENS,
    add_random_tokens,
    random_engine,
    random_text,
)
from tests.plugins.llm.tiny import Tiny

TEMPLATE = "{{ pad_token }}{{ messages[0].content }}{{ eos_token }}"
TEXTS = 50  # for each tokenizer


def write_folder(folder, rows=MOST_TOKENS):
    sizes = {"layers": 1, "width": 32, "feed_forward_width": 32, "heads": 2, "kv_heads": 1}
    Tiny(vocabulary=rows, template=None, **sizes).write_folder(folder)
    (folder / "special_tokens_map.json").write_text(json.dumps({"pad_token": "<s>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def convert(folder, engine):
    """The library's reading of `engine` once saved, and the GGUF file unless it is refused."""
    engine.save(path := str(folder / "tokenizer.json"))
    try:
        quantize_model(folder, target := folder / "model.gguf", "f16", overwrite=True)
    except (kp.Unsupported, kp.FormatError) as error:
        if not re.search("cuts (text|words)|bad split", str(error)):
            raise
        target = None
    return tokenizers.Tokenizer.from_file(path), target


def compare(rng, folder, engine, texts):
    peer, file = convert(folder, engine)
    added = peer.get_added_tokens_decoder()
    special = {id for id, token in added.items() if token.special}
    texts = [random_text(rng, [each.content for each in added.values()]) for _ in range(texts)]
    for source in filter(None, [folder, file]):
        ours = open_checkpoint(source).build_tokenizer()
        for text in texts:
            try:
                compare_text(ours, peer, special, text)
            except kp.FormatError as error:
                # The library panics where an added token of spaces meets one that strips them.
                if "bad split" not in str(error):
                    raise
        if isinstance(peer.decoder, tokenizers.decoders.ByteLevel):  # A model may write any bytes.
            ids = rng.choices(range(peer.get_vocab_size()), k=40)
            assert "".join(ours.stream(ids, continues=False)) == peer.decode(ids)
    return file


def compare_text(ours, peer, special, text):
    ids, shown = ours.encode(text, add_special=False), ascii(text)
    assert ids == peer.encode(text, add_special_tokens=False).ids, shown
    start = [*takewhile(bool, (framed := peer.encode("a")).special_tokens_mask)]
    assert ours.encode(text) == framed.ids[: len(start)] + ids, shown
    assert ours.decode(ids) == peer.decode(ids), shown
    assert "".join(ours.stream(ids, continues=False)) == peer.decode(ids), shown
    assert not special & {*ours.encode(text, add_special=False, literal=True)}, shown

    chat = ours.encode_chat([{"role": "user", "content": text}])
    if not {*"<[\uff1c"} & {*text}:
        wanted = peer.encode(f"<s>{text}</s>", add_special_tokens=False).ids[1:]
        assert chat[len(chat) - len(wanted) :] == wanted, shown


def test_generated_tokenizers(search, tmp_path):
    folder, converted = write_folder(tmp_path), []

    def check(seed):
        rng = random.Random(seed)
        converted.append(bool(compare(rng, folder, random_engine(rng), TEXTS)))

    search(check, 60)
    assert sum(converted) > len(converted) / 2  # Refusing them all would not do.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_vocabularies_with_generated_tokens(search, tmp_path, name):
    text = Path(huggingface_hub.hf_hub_download(name, "tokenizer.json")).read_text("utf-8")
    folder = write_folder(tmp_path, rows=50_300)
    assert convert(folder, tokenizers.Tokenizer.from_str(text))[1]

    def check(seed):
        rng, engine = random.Random(seed), tokenizers.Tokenizer.from_str(text)
        add_random_tokens(rng, engine, ["<s>", "</s>"])
        compare(rng, folder, engine, 20 * TEXTS)

    search(check, 2)


@pytest.mark.slow
def test_llama_cpp_opens_the_files(tmp_path):
    folder = write_folder(tmp_path)
    for rng in map(random.Random, range(20)):
        peer, file = convert(folder, random_engine(rng))
        if file:
            text = "It's 2024"
            assert llama_cpp.tokenize(file, text) == peer.encode(text, add_special_tokens=False).ids
