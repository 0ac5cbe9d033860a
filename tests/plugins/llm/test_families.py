"""What holds for every family. test_family_peers.py checks their arithmetic against others'."""

import gc
import json
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import kernport as kp
from kernport import plugins
from kernport.program import Program
from kernport_llm import Model, runner
from kernport_llm.config import Design
from kernport_llm.families import Family, families, find_family
from kernport_llm.families.llama import Llama
from kernport_llm.files import open_checkpoint
from tests.core.stand_in import StandIn
from tests.plugins.llm import members
from tests.plugins.llm.members import FAMILIES, OPTIONS, WINDOWS
from tests.plugins.llm.tiny import Tiny, nmse

IDS = np.random.default_rng(0).integers(3, 300, size=40).tolist()
GREEDY = {"temperature": 0, "ignore_eos": True}
FLOAT16_CACHE = 1e-6  # the NMSE allowed wherever float16 takes part
SHALLOW = [name for name in FAMILIES if FAMILIES[name].layers < 10]


def answer(model, ids, count):
    return list(model.generate_ids(ids, max_tokens=count, **GREEDY))


def check_decodes_natively(model):
    """Every step replays one recording, and a call that fell back would be a step of its own."""
    with patch.object(Program, "run", autospec=True, side_effect=Program.run) as run:
        answer(model, [5], 3)
    programs = [call.args[0] for call in run.call_args_list]
    assert len(programs) == 3
    (program,) = set(programs)
    assert len(program.steps) == len(program.recordings) == 1


def test_each_family_has_a_member_here(tmp_path):
    folders = (each.write_folder(tmp_path / name) for name, each in FAMILIES.items())
    found = {open_checkpoint(folder).config.family for folder in folders}
    assert found == {family.name for family in families()}


@pytest.mark.parametrize("name", [*FAMILIES, "yarn", "longrope", "llama with biases"])
def test_a_gguf_file_and_sharded_safetensors_agree(name, tmp_path):
    member = (FAMILIES | OPTIONS)[name]
    sources = member.write_gguf(tmp_path / "a.gguf"), member.write_folder(tmp_path, shards=2)
    assert nmse(*(Model.load(source).logits(IDS) for source in sources)) < FLOAT16_CACHE


@pytest.mark.parametrize("name", FAMILIES)
def test_decoding_is_one_native_call_and_follows_the_logits(name, tmp_path):
    model = Model.load(FAMILIES[name].write_gguf(tmp_path / "a.gguf"))
    check_decodes_natively(model)
    found = answer(model, IDS[:20], 8)
    assert found == model.logits(IDS[:20] + found)[19:-1].argmax(-1).tolist()


@pytest.mark.parametrize("name", [*SHALLOW, "baichuan 7B"])
def test_tied_and_untied_embeddings(name, write):
    member = FAMILIES[name]
    tied, untied = (
        replace(member, tied=each, settings=member.settings | {"tie_word_embeddings": each})
        for each in (True, False)
    )
    expected = Model.load(write(tied)).logits(IDS)
    doubled = 2 * tied.plain_weights["model.embed_tokens.weight"]
    vars(untied)["plain_weights"] = tied.plain_weights | {"lm_head.weight": doubled}
    assert nmse(Model.load(write(untied)).logits(IDS), 2 * expected) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("name", FAMILIES)
def test_awkward_widths_and_alignment_64_stay_on_tuned_kernels(name, tied, tmp_path):
    member = replace(FAMILIES[name], tied=tied)
    if name in SHALLOW:  # Baichuan comes only in 32 or 40 layers, which take too long to write.
        wide = {"layers": 1, "width": 896, "feed_forward_width": 2688, "head_width": 64}
        member = replace(member, **wide, heads=14, kv_heads=14 if name == "gpt2" else 2)
    path = member.write_gguf(tmp_path / "a.gguf", "q8_0", metadata={"general.alignment": 64})
    check_decodes_natively(model := Model.load(path))
    with kp.using("fallback"):
        expected = model.logits(IDS[:3])
    assert nmse(model.logits(IDS[:3]), expected) < 1e-2  # from rounding activations to int8


@pytest.mark.parametrize("name", ["gemma3", "gpt2", "qwen3moe", "baichuan 13B"])
def test_a_batch_gives_each_sequence_what_it_would_get_alone(name, tmp_path):
    model = Model.load(FAMILIES[name].write_gguf(tmp_path / "a.gguf"))
    batch = [IDS[:3], IDS[:17]]
    together = model.generate_batch(batch, max_tokens=6, **GREEDY)
    assert together == [answer(model, ids, 6) for ids in batch]


@pytest.mark.parametrize("name", ["gemma3", "gpt2", "qwen3moe", "baichuan 13B", "longrope"])
def test_on_a_device(name, tmp_path):
    path = (FAMILIES | OPTIONS)[name].write_gguf(tmp_path / "a.gguf")
    batch, options = [IDS[:3], IDS[:31]], {"max_tokens": 4, **GREEDY}
    with kp.using(backend := StandIn()):
        found = Model.load(path, device=backend.device).generate_batch(batch, **options)
    assert found == Model.load(path).generate_batch(batch, **options)


def test_a_window_hides_earlier_tokens(tmp_path):
    model = Model.load(replace(WINDOWS["mistral"], layers=1).write_folder(tmp_path))
    changed = np.any(model.logits(IDS) != model.logits([1, *IDS[1:]]), -1)
    assert np.flatnonzero(changed).tolist() == [*range(8)]


def test_longrope_reads_a_sequence_again_when_it_crosses_its_reach(tmp_path):
    model = Model.load(members.longrope.write_gguf(tmp_path / "a.gguf"))
    batch = [IDS[:5], IDS[:28], IDS, IDS[:28], IDS[:26]]
    expected = [[] for _ in batch]
    for ids, found in zip(batch, expected, strict=True):
        for _ in range(8):
            found.append(int(model.logits(ids + found)[-1].argmax()))
    assert [answer(model, ids, 8) for ids in batch] == expected
    assert model.generate_batch(batch, max_tokens=8, **GREEDY) == expected


def test_longrope_chooses_its_factors_by_the_whole_sequence(tmp_path, monkeypatch):
    model = Model.load(members.longrope.write_gguf(tmp_path / "a.gguf"))
    whole = model.logits(IDS)
    monkeypatch.setattr(runner, "CHUNK", 25)  # The first chunk alone is within their reach.
    assert nmse(model.logits(IDS), whole) < FLOAT16_CACHE


def test_the_last_layer_goes_on_with_the_rows_asked_for(model, monkeypatch):
    monkeypatch.setattr(runner, "CHUNK", 25)
    with patch.object(kp, "swiglu", wraps=kp.swiglu) as swiglu:
        answer(model, IDS, 1)
    assert [call.args[0].shape[1] for call in swiglu.call_args_list] == [25, 15, 1]


@pytest.mark.parametrize("added_tokens", [0, 8])
def test_baichuan_2_gives_its_output_rows_a_length_of_1(write, added_tokens):
    member = replace(
        members.baichuan, vocabulary=125_696 + added_tokens, width=8, heads=2, kv_heads=2
    )
    member = replace(member, head_width=4, feed_forward_width=8)
    rows = member.plain_weights["lm_head.weight"]
    found = Model.load(write(member)).logits(IDS[:4])
    twin = replace(member.as_family(members.llama), architecture="llama")
    twin.plain_weights["lm_head.weight"] = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    assert nmse(found, Model.load(write(twin)).logits(IDS[:4])) < FLOAT16_CACHE


@pytest.mark.parametrize(
    ("name", "vocabulary", "frequencies"),
    [
        ("THUDM/ChatGLM2-6B-32K", 65_024, np.array([1, 0.1, 0.01, 0.001]) / 16),
        ("THUDM/chatglm3-6b-32k", 65_024, [1, 20**-1, 20**-2, 20**-3]),
        ("output/checkpoint-500", 151_552, [1, 20**-1, 20**-2, 20**-3]),
    ],
)
def test_only_chatglm2_divides_positions_by_its_ratio(name, vocabulary, frequencies, tmp_path):
    settings = {"rope_ratio": 16, "padded_vocab_size": vocabulary, "_name_or_path": name}
    members.chatglm.write_folder(tmp_path, config=settings)
    np.testing.assert_allclose(open_checkpoint(tmp_path).config.rope.frequencies[0], frequencies)


def test_scaling_added_by_hand_keeps_the_base_that_transformers_saved(tmp_path):
    settings = {
        "rope_theta": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "rope_scaling": {"rope_type": "linear", "factor": 4},
    }
    FAMILIES["qwen3"].write_folder(tmp_path, config=settings)
    rope = open_checkpoint(tmp_path).config.rope
    assert (rope.base, rope.frequencies[0, 0]) == (1e6, 0.25)


def test_gpt_2_as_first_published(tmp_path):
    """With no prefix to its names, and with the causal mask among its tensors."""
    member = members.gpt2
    tensors = dict.fromkeys(member.weights) | {"h.0.attn.bias": np.ones((1, 1, 4, 4), np.float32)}
    tensors |= {name.removeprefix("transformer."): x for name, x in member.weights.items()}
    old = Model.load(member.write_folder(tmp_path / "old", tensors=tensors))
    new = Model.load(member.write_folder(tmp_path / "new"))
    np.testing.assert_array_equal(old.logits(IDS), new.logits(IDS))
    with pytest.raises(kp.InvalidArgument, match="learned only 320 positions"):
        Model.load(tmp_path / "new", context=321)


@pytest.mark.parametrize("name", ["gpt2", "qwen3moe"])
def test_quantizing_transposed_and_stacked_matrices(name, write, tmp_path):
    stored = Model.load(FAMILIES[name].write_gguf(tmp_path / "q.gguf", "q8_0"))
    converted = Model.load(write(FAMILIES[name]), quantize="q8_0")
    assert answer(converted, [5], 3) == answer(stored, [5], 3)  # converts inside a recording
    np.testing.assert_array_equal(converted.logits(IDS), stored.logits(IDS))


def test_converted_weights_are_held_once(tmp_path):
    tiny = Tiny(width=512, feed_forward_width=2048)
    path, weights = tiny.write_gguf(tmp_path / "a.gguf"), sum(x.size for x in tiny.weights.values())
    Model.load(path, quantize="q8_0").logits([1, 2])  # compiles the kernels
    tracemalloc.start()
    try:
        (model := Model.load(path, quantize="q8_0")).logits([1, 2])
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert model.context
    assert weights < held < 1.4 * weights


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("baichuan 7B", "auto_map", {"AutoModelForCausalLM": "modeling_other.Model"}),
        ("chatglm", "_name_or_path", "output/checkpoint-500"),
        ("chatglm", "apply_residual_connection_post_layernorm", True),
        ("chatglm", "position_encoding_2d", True),
        ("chatglm", "pre_seq_len", 128),
        ("chatglm", "quantization_bit", 4),
        ("chatglm", "rmsnorm", False),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "hidden_activation", "gelu"),
        ("gemma3", "layer_types", ["sliding_attention"]),
        ("gemma3", "layer_types", ["chunked_attention"] * 7),
        ("gemma3", "rope_parameters", {"rope_type": "linear", "factor": 2}),
        ("gemma3", "use_bidirectional_attention", True),
        ("glm4", "rope_parameters", {"mrope_section": [1, 1, 2]}),
        ("gpt2", "activation_function", "relu"),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "scale_attn_weights", False),
        ("llama", "layer_types", ["sliding_attention"] * 2),
        ("mistral", "attention_bias", True),
        ("phi3", "rope_scaling", members.LONGROPE | {"short_mscale": 1.2}),
        ("qwen2", "dual_chunk_attention_config", {"chunk_size": 16}),
        ("qwen2", "rope_scaling", {"type": "dynamic", "factor": 2}),
        ("qwen3moe", "decoder_sparse_step", 2),
        ("qwen3moe", "mlp_only_layers", [0]),
        ("smollm3", "sliding_window", 8),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, key, value, tmp_path):
    member = replace(FAMILIES[name], head_width=12) if name == "phi3" else FAMILIES[name]
    with pytest.raises(kp.KernportError, match=key):
        Model.load(member.write_folder(tmp_path, config={key: value}))


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("baichuan 7B", {"block_count": 24}, "rope or ALiBi"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("glm4", {"rope.dimension_sections": [1, 1, 2, 0]}, "dimension_sections"),
        ("glm4", {"rope.dimension_count": 18}, "rope cannot turn 18"),
        ("gpt2", {"rope.freq_base": 100.0}, "rope.freq_base"),
        ("phi3", {"rope.scaling.type": "longrope"}, "rope_factors_short.weight is missing"),
        ("qwen3", {"pooling_type": 3}, "pooling_type"),
        ("qwen3", {"rope.scaling.type": "yarn", "rope.freq_base": 1.0}, "base above 1"),
        ("qwen3", {"rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier"),
        ("qwen3moe", {"expert_gating_func": 2}, "expert_gating_func"),
        ("qwen3moe", {"expert_used_count": 7}, "7 of 6 experts"),
    ],
)
def test_a_gguf_key_that_is_not_implemented_is_refused(name, keys, message, tmp_path):
    member = replace(FAMILIES[name], keys=FAMILIES[name].keys | keys)
    with pytest.raises(kp.KernportError, match=message):
        Model.load(member.write_gguf(tmp_path / "a.gguf"))


@pytest.mark.parametrize("name", [*SHALLOW, "longrope", "yarn"])
def test_any_value_of_a_setting_gives_a_model_or_a_kernport_error(name, tmp_path):
    member = (FAMILIES | OPTIONS)[name]
    folder, rng = member.write_folder(tmp_path), np.random.default_rng(0)
    values = [None, 0, -1, 1, 2**62, 1e308, 1e-320, float("nan"), "x", [], [1], {}, {"a": 1}, True]
    for key in member.config:
        for index in rng.choice(len(values), 3):
            (folder / "config.json").write_text(json.dumps(member.config | {key: values[index]}))
            with suppress(kp.KernportError):
                assert Model.load(folder).config.family


def test_two_tensors_for_one_place(tmp_path):
    again = {"wte.weight": members.gpt2.weights["transformer.wte.weight"] * 2}
    with pytest.raises(kp.FormatError, match="has both"):
        Model.load(members.gpt2.write_folder(tmp_path, tensors=again))


class Normed(Family):
    name = "normed"
    model_types = architectures = ("normed",)
    design = Design(head_norms=True)


@pytest.fixture
def offered():
    """What a plugin's `kernport_families` returns."""
    offers = []

    class Plugin:
        @kp.hookimpl
        def kernport_families(self):
            return offers

    plugins._manager().register(Plugin(), "third party")
    yield offers
    plugins._manager().unregister(name="third party")


def test_a_plugin_adds_a_family(offered, tmp_path):
    folder = members.qwen3.write_folder(tmp_path / "normed", config={"model_type": "normed"})
    with pytest.raises(kp.Unsupported, match="family 'normed'"):
        Model.load(folder)
    offered.append(Normed())
    expected = Model.load(members.qwen3.write_folder(tmp_path / "qwen3")).logits(IDS)
    np.testing.assert_array_equal(Model.load(folder).logits(IDS), expected)


@pytest.mark.parametrize(
    ("base", "claims", "reason"),
    [
        (Normed, {"model_types": ("mistral",)}, "'mistral' already reads the model type 'mistral'"),
        (Normed, {"architectures": ("llama",)}, "'llama' already reads the architecture 'llama'"),
        (Normed, {}, "'normed' already reads the architecture 'normed'"),
        (Normed, {"name": "llama", "model_types": (), "architectures": ()}, "named 'llama'"),
        (Llama, {}, "'llama' already reads"),
    ],
)
def test_a_plugin_that_claims_anothers_files_is_left_out(offered, base, claims, reason):
    offered += [Normed(), type("Mine", (base,), {"name": "mine"} | claims)()]
    with pytest.warns(kp.PluginWarning, match=reason):
        assert type(find_family("llama", lambda family: family.model_types)) is Llama


def test_a_plugin_may_subclass_one_of_our_families(offered):
    offered.append(type("Mine", (Llama,), {"name": "mine", "model_types": ("mine",)})())
    assert find_family("mine", lambda family: family.model_types).name == "mine"
    assert find_family("llama", lambda family: family.architectures).name == "llama"


def test_a_plugin_that_offers_something_else_is_left_out(offered, tmp_path):
    offered.append(Normed)
    folder = Tiny().write_folder(tmp_path, config={"model_type": "normed"})
    with pytest.warns(kp.PluginWarning, match="third party"), pytest.raises(kp.Unsupported):
        Model.load(folder)
