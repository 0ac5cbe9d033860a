"""What a model's files say besides its arithmetic."""

import json

import pytest

import kernport as kp
from kernport_llm.files import open_checkpoint
from tests.plugins.llm.tiny import END_OF_TURN, Tiny


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({}, {}),
        ({"do_sample": True}, {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "top_k": 0, "top_p": 0.5}, {"temperature": 1, "top_p": 0.5}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"temperature": 0.7, "repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
    ],
)
def test_sampling_defaults_of_a_folder(generation, expected, tmp_path):
    (Tiny().write_folder(tmp_path) / "generation_config.json").write_text(json.dumps(generation))
    assert open_checkpoint(tmp_path).sampling == expected


def test_sampling_defaults_of_a_gguf_file(tmp_path):
    stored = {"temp": 0.5, "top_k": 20, "penalty_repeat": 1.25}
    metadata = {f"general.sampling.{key}": value for key, value in stored.items()}
    checkpoint = open_checkpoint(Tiny().write_gguf(tmp_path / "a.gguf", metadata=metadata))
    assert checkpoint.sampling == {"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25}


def test_the_listing_outlasts_the_building_of_the_network(write):
    checkpoint, weights = open_checkpoint(write(Tiny())), Tiny().weights
    checkpoint.build_network()
    assert len(checkpoint.tensors.listing()) == len(weights)
    assert checkpoint.tensors.nbytes == sum(array.nbytes for array in weights.values())


@pytest.mark.parametrize(("kind", "ends"), [(1, {2}), (3, {1, 2}), (4, {2})])
def test_an_end_of_turn_counts_whatever_its_type_and_a_closing_tag_does_not(kind, ends, tmp_path):
    tokens = {"tokens": ["a", "</s>", "<|end|>"], "token_type": [1, kind, kind], "eos_token_id": 0}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in tokens.items()}
    path = Tiny().write_gguf(tmp_path / "a.gguf", metadata=metadata)
    assert open_checkpoint(path).end_ids == {0} | ends


def test_an_end_token_that_only_the_tokenizer_names(tmp_path):
    """transformers 5 saves no `added_tokens_decoder`, in which to look its id up."""
    (Tiny().write_folder(tmp_path) / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|im_end|>"})
    )
    assert open_checkpoint(tmp_path).build_tokenizer().end_ids == {END_OF_TURN}


def test_an_adapter_beside_the_weights_is_not_passed_over(tmp_path):
    (Tiny().write_folder(tmp_path) / "adapter_model.safetensors").touch()
    with pytest.raises(kp.Unsupported, match=r"adapter.*merge"):
        open_checkpoint(tmp_path)
