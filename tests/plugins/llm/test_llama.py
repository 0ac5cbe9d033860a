"""The arithmetic, against a float64 reference."""

import ml_dtypes
import numpy as np
import pytest

import kernport as kp
from kernport_llm import Model
from tests.plugins.llm.tiny import VARIANTS, Tiny, nmse

IDS = np.random.default_rng(0).integers(320, size=40)
FLOAT16_CACHE = 1e-6  # the NMSE allowed wherever float16 takes part


@pytest.mark.parametrize("name", VARIANTS)
def test_logits(name, write):
    tiny = VARIANTS[name]
    logits = Model.load(write(tiny)).logits(IDS)
    assert (logits.dtype, logits.shape) == (np.float32, (40, 320))
    assert nmse(logits, tiny.logits(IDS)) < FLOAT16_CACHE


def test_logits_of_a_prompt_in_several_chunks(model):
    ids = np.random.default_rng(1).integers(320, size=530)
    assert nmse(model.logits(ids)[500:], Tiny().logits(ids)[500:]) < FLOAT16_CACHE


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_sharded_safetensors(dtype, tmp_path):
    tiny = Tiny()
    for array in tiny.weights.values():
        array[...] = array.astype(dtype)
    logits = Model.load(tiny.write_folder(tmp_path, dtype, shards=3)).logits(IDS)
    assert nmse(logits, tiny.logits(IDS)) < (FLOAT16_CACHE if dtype == np.float16 else 1e-5)


@pytest.mark.parametrize("format", ["f16", "bf16", "q8_0", "q4_0"])
def test_quantizing_at_load_equals_a_quantized_file(format, tiny_gguf, tmp_path):
    stored = Model.load(Tiny().write_gguf(tmp_path / "q.gguf", format)).logits(IDS)
    np.testing.assert_array_equal(Model.load(tiny_gguf, quantize=format).logits(IDS), stored)


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_quantized_weights(format, write):
    with kp.using("fallback"):  # which does not round the activations
        logits = Model.load(write(Tiny()), quantize=format).logits(IDS)
    expected = Tiny().logits(IDS, lambda matrix: kp.dequantize(kp.quantize(matrix, format)))
    assert nmse(logits, expected) < FLOAT16_CACHE


def test_rope_settings_as_transformers_5_saves_them(tmp_path):
    tiny = VARIANTS["llama3 rope"]
    parameters = tiny.rope_scaling | {"rope_theta": tiny.rope_base}
    config = {"rope_theta": None, "rope_scaling": None, "rope_parameters": parameters}
    logits = Model.load(tiny.write_folder(tmp_path, config=config)).logits(IDS)
    assert nmse(logits, tiny.logits(IDS)) < FLOAT16_CACHE


def test_alignment_64(model, tmp_path):
    path = Tiny().write_gguf(tmp_path / "a.gguf", metadata={"general.alignment": 64})
    np.testing.assert_array_equal(Model.load(path).logits(IDS), model.logits(IDS))
