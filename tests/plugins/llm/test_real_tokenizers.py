"""Real vocabularies and templates, from llama.cpp's source, against the ids that others give."""

import random
from functools import cache

import pytest

from kernport_llm.files.gguf import read_gguf
from kernport_llm.files.settings import Settings
from kernport_llm.text.chat import ChatTemplate
from kernport_llm.text.end_tokens import end_ids
from kernport_llm.text.from_folder import tokenizer_from_folder
from kernport_llm.text.from_gguf import tokenizer_from_gguf
from tests import llama_cpp

pytestmark = pytest.mark.slow

MODELS = llama_cpp.SOURCE / "models"
TALK = [
    {"role": "user", "content": "Why is the sky blue?"},
    {"role": "assistant", "content": "Light scatters.\n\n你好 🦙"},
    {"role": "user", "content": "And at night?"},
]


def metadata(name):
    return read_gguf(MODELS / f"ggml-vocab-{name}.gguf").metadata


@cache
def load(name):
    return tokenizer_from_gguf(metadata(name))


def examples(name):
    texts = (MODELS / f"ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    lines = (MODELS / f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    ids = [[*map(int, line.split())] for line in lines]
    return list(zip(texts.split("\n__ggml_vocab_test__\n")[:-1], ids, strict=True))


@pytest.mark.parametrize(
    "name", ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "refact", "starcoder"]
)
def test_the_expected_ids(name):
    tokenizer = load(name)
    assert len(examples(name)) > 40
    for text, ids in examples(name):
        assert tokenizer.encode(text, add_special=False) == ids
        assert "".join(tokenizer.stream(ids, continues=False)) == text


def mixed_text():
    """The examples in pieces, in another order."""
    rng, whole = random.Random(0), "".join(text for text, _ in examples("gpt-2"))
    whole += "camelCase HTMLParser DON'T a/b/\n/c 1234567"
    return "".join(whole[at : at + 7] for at in rng.choices(range(len(whole)), k=1500)) + "."


@pytest.mark.parametrize("pre", ["chatglm-bpe", "glm4", "dbrx", "smollm", "tekken", "gpt-4o"])
def test_pre_tokenizers_without_expected_files_cut_as_in_llama_cpp(pre, tmp_path):
    import gguf

    source = metadata("llama-bpe")
    writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    # The first merges make the first tokens, and a part of the vocabulary is quicker to write.
    tokens = source.get("tokenizer.ggml.tokens")[:20_000]
    known = set(tokens)
    merges = source.get("tokenizer.ggml.merges")
    merges = [each for each in merges if known >= {*each.split(" "), each.replace(" ", "")}]
    writer.add_token_list(tokens)
    writer.add_token_types([1] * len(tokens))
    writer.add_token_merges(merges)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    # llama.cpp tells capitals from small letters only in ASCII; the publishers do everywhere.
    text = mixed_text()
    if pre in ("tekken", "gpt-4o"):
        text = "".join(each for each in text if each.isascii() or each.upper() == each.lower())
    ours = tokenizer_from_gguf(read_gguf(path).metadata)
    assert ours.encode(text, add_special=False) == llama_cpp.tokenize(path, text)


@pytest.mark.parametrize("name", ["phi-3", "qwen2"])
def test_a_chat_is_cut_as_in_llama_cpp(name):
    tokenizer = load(name)
    text = tokenizer.chat_template.render(TALK)
    assert tokenizer.encode_chat(TALK) == llama_cpp.tokenize(
        MODELS / f"ggml-vocab-{name}.gguf", text
    )


@pytest.mark.parametrize(
    "name", ["gemma-4", "llama-bpe", "llama-spm", "phi-3", "qwen35", "refact", "starcoder"]
)
def test_generation_ends_at_the_tokens_at_which_it_does_in_llama_cpp(name):
    wanted, source = llama_cpp.end_ids(MODELS / f"ggml-vocab-{name}.gguf"), metadata(name)
    tokens, kinds = (source.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    markup = {id for id in wanted if tokens[id] == "</s>" and kinds[id] != 3}
    assert end_ids(source) | markup == wanted


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_publishers_folder_is_cut_as_in_transformers(name, tmp_path):
    import transformers

    peer = transformers.AutoTokenizer.from_pretrained(name)
    peer.save_pretrained(tmp_path)
    text = mixed_text() + "<|endoftext|> a"
    assert tokenizer_from_folder(tmp_path).encode(text) == peer.encode(text)


@pytest.mark.parametrize("legacy", [True, False])
def test_special_text_in_a_message_leaves_sentencepieces_spacing_alone(legacy, tmp_path):
    import transformers
    from transformers.convert_slow_tokenizer import generate_merges

    tokens = metadata("llama-spm").get("tokenizer.ggml.tokens")
    ids = {token: id for id, token in enumerate(tokens)}
    peer = transformers.LlamaTokenizer(vocab=ids, merges=generate_merges(ids, None), legacy=legacy)
    peer.chat_template = "<s>{% for m in messages %}[INST] {{ m.content }}</s>{% endfor %}"
    peer.save_pretrained(tmp_path)
    ours = tokenizer_from_folder(tmp_path)

    plain = peer.apply_chat_template(TALK)["input_ids"]
    assert ours.encode_chat(TALK) == plain
    found = ours.encode_chat([*TALK, {"role": "user", "content": "a <s>b</s> c"}])
    assert found[: len(plain)] == plain
    assert (found.count(peer.bos_token_id), found.count(peer.eos_token_id)) == (1, 4)
    assert ours.decode(found).endswith("[INST] a <s>b</s> c")


def test_baichuan():
    """With the ids that chatglm.cpp's tests expect of Baichuan-13B-Chat."""
    source = metadata("baichuan")
    values = {key: source.get(key) for key in source} | {"general.name": "Baichuan-13B-Chat"}
    tokenizer = tokenizer_from_gguf(Settings(source.path, values))
    assert tokenizer.encode("你是谁") == [9875, 21797]
    question = [{"role": "user", "content": "你好呀"}]
    assert tokenizer.encode_chat(question) == [195, 9875, 31213, 32889, 196]
    text = mixed_text()
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    "name",
    [
        "GLM-4.6",
        "HuggingFaceTB-SmolLM3-3B",
        "Qwen-Qwen2.5-7B-Instruct",
        "Qwen-Qwen3-0.6B",
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        "google-gemma-2-2b-it",
        "meta-llama-Llama-3.1-8B-Instruct",
        "meta-llama-Llama-3.2-3B-Instruct",
        "microsoft-Phi-3.5-mini-instruct",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ],
)
def test_templates_render_as_in_transformers(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = (MODELS / f"templates/{name}.jinja").read_text("utf-8")
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    system = [] if "gemma" in name else [{"role": "system", "content": "Be brief."}]
    for talk in (TALK, system + TALK):
        (expected,), _ = render_jinja_template(
            [talk], chat_template=source, add_generation_prompt=True, **tokens
        )
        assert ChatTemplate(source, tokens).render(talk) == expected
