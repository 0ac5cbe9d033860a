"""`kernport quantize`, whose files are read here by the gguf package and by llama.cpp."""

import errno
import signal
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

import kernport as kp
from kernport_llm import Model
from kernport_llm.commands.quantize import quantize
from kernport_llm.quantize import quantize_model
from tests import llama_cpp
from tests.helpers import nmse, python, symlink
from tests.plugins.llm.tiny import Tiny

WIDE = Tiny(vocabulary=300, width=256, feed_forward_width=288, head_width=64)
IDS = list(range(3, 19))


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def formats(path):
    return {name: tensor.tensor_type.name.lower() for name, tensor in tensors(path).items()}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return WIDE.write_gguf(tmp_path_factory.mktemp("wide") / "wide.gguf", "f16")


@pytest.fixture
def target(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model.gguf"


@pytest.mark.parametrize(
    ("mix", "bits"),
    [("q4_0", 4), ("q4_k_m", 4), ("q5_k_m", 5), ("q6_k", 6), ("q8_0", 8), ("f16", 16)],
)
def test_every_tensor_is_as_close_as_its_bits_allow(wide, target, mix, bits):
    quantize_model(wide, target, mix.upper())
    before, after = tensors(wide), tensors(target)
    assert list(after) == list(before)
    for name, tensor in after.items():
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert nmse(values, before[name].data) <= (values.ndim > 1) * 3 * 4.0**-bits
    stated = gguf.GGUFReader(target).fields["general.file_type"].contents()
    assert gguf.LlamaFileType(stated).name == f"MOSTLY_{mix.upper()}"
    assert list(target.parent.iterdir()) == [target]


def test_the_command_writes_q4_k_m_which_then_runs(wide, target):
    result = CliRunner().invoke(quantize, [str(wide), str(target)], catch_exceptions=False)
    assert result.stdout.startswith(f"wrote {target}")
    assert formats(target).items() >= {
        ("token_embd.weight", "q4_k"),
        ("blk.0.attn_norm.weight", "f32"),
        ("blk.0.attn_v.weight", "q4_k"),
        ("blk.1.attn_v.weight", "q6_k"),
        ("blk.0.ffn_down.weight", "q5_0"),  # 288 columns
        ("blk.1.ffn_down.weight", "q8_0"),
        ("output.weight", "q6_k"),
    }
    with kp.using("fallback"):
        models = Model.load(target), Model.load(wide, quantize="q4_0")
        ours, plain = (nmse(model.logits(IDS), WIDE.logits(IDS)) for model in models)
    assert ours < plain


def test_rows_that_fit_no_block_stay_floats(tmp_path, target):
    quantize_model(Tiny(feed_forward_width=80).write_gguf(tmp_path / "a.gguf"), target)
    assert formats(target)["blk.0.ffn_down.weight"] == "f16"


def test_metadata_is_copied_byte_for_byte(tmp_path, target):
    extras = {"odd.bytes": "@@@@", "odd.nested": [[1, 2], [3]], "general.alignment": 64}
    source = Tiny().write_gguf(tmp_path / "a.gguf", metadata=extras)
    source.write_bytes(source.read_bytes().replace(b"@@@@", b"\xff\xfe\0a"))
    quantize_model(source, target, "q8_0")
    before, after = gguf.GGUFReader(source).fields, gguf.GGUFReader(target).fields
    for key in before.keys() - {"GGUF.kv_count", "general.alignment"}:
        assert [*map(bytes, after[key].parts)] == [*map(bytes, before[key].parts)], key


def test_shards_and_threads_change_nothing(wide, tmp_path, monkeypatch, restore_threads):
    quantize_model(wide, tmp_path / "whole.gguf")
    WIDE.write_gguf(tmp_path / "a.gguf", "f16", split_max_tensors=12)
    monkeypatch.setattr("kernport_llm.checkpoint._SLAB", 10_000)
    kp.set_threads(3)
    quantize_model(tmp_path / "a-00001-of-00002.gguf", tmp_path / "joined.gguf")
    assert (tmp_path / "joined.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


@pytest.mark.parametrize("alias", ["the same", "another shard", "symlink_to", "hardlink_to"])
def test_the_input_is_never_overwritten(tmp_path, alias):
    Tiny().write_gguf(tmp_path / "a.gguf", split_max_tensors=12)
    first, second = sorted(tmp_path.iterdir())
    target = {"the same": first, "another shard": second}.get(alias, tmp_path / "link.gguf")
    if alias.endswith("_to"):
        (symlink if alias == "symlink_to" else Path.hardlink_to)(target, first)
    before = target.read_bytes()
    with pytest.raises(kp.InvalidArgument, match="the model being read"):
        quantize_model(first, target, overwrite=True)
    assert target.read_bytes() == before


def test_another_file_is_replaced_only_on_request(tiny_gguf, target):
    target.write_text("mine")
    with pytest.raises(kp.FileError, match="--overwrite"):
        quantize_model(tiny_gguf, target)
    assert target.read_text() == "mine"
    quantize_model(tiny_gguf, target, overwrite=True)
    assert "output.weight" in tensors(target)


@pytest.mark.parametrize(
    ("error", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), kp.FileError)],
)
def test_a_failure_halfway_leaves_the_folder_as_it_was(tiny_gguf, target, error, raised):
    def fail(done, total):
        if done > total // 2:
            raise error

    target.write_text("mine")
    with pytest.raises(raised):
        quantize_model(tiny_gguf, target, overwrite=True, progress=fail)
    assert [path.read_text() for path in target.parent.iterdir()] == ["mine"]


def test_so_does_being_told_to_stop(tiny_gguf, target):
    code = f"""
        import os, signal
        from kernport_llm.commands.quantize import quantize
        os.fsync = lambda _: signal.raise_signal({signal.SIGTERM})
        quantize([{str(tiny_gguf)!r}, {str(target)!r}, "--format=f16"])
    """
    assert "Aborted" in python(code, check=False).stderr
    assert not list(target.parent.iterdir())


@pytest.mark.parametrize("weight", [np.nan, -np.inf, 1e30])
def test_a_weight_that_no_format_can_hold_is_named(tmp_path, target, weight):
    matrix = np.ones((96, 64), np.float32)
    matrix[5, 5] = weight
    source = Tiny().write_gguf(tmp_path / "a.gguf", tensors={"blk.1.ffn_up.weight": matrix})
    with pytest.raises(kp.FormatError, match=r"blk\.1\.ffn_up"):
        quantize_model(source, target)
    assert not list(target.parent.iterdir())


def test_a_quantized_model_is_quantized_again_only_on_request(tmp_path, target):
    source = Tiny().write_gguf(tmp_path / "a.gguf", "q8_0")
    with pytest.raises(kp.InvalidArgument, match="already quantized"):
        quantize_model(source, target, "q4_0")
    quantize_model(source, target, "q4_0", requantize=True)
    assert formats(target)["blk.0.attn_q.weight"] == "q4_0"


@pytest.mark.parametrize(
    ("name", "mix", "message"),
    [
        (".", "q8_0", "not a regular file"),
        ("absent/a.gguf", "q8_0", "no folder"),
        ("a.gguf", "q4_km", "did you mean 'q4_k_m'"),
    ],
)
def test_bad_arguments(tiny_gguf, tmp_path, name, mix, message):
    with pytest.raises(kp.KernportError, match=message):
        quantize_model(tiny_gguf, tmp_path / name, mix)


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["q4_0", "q4_k_m", "q5_k_m", "q6_k", "q8_0", "f16"])
@pytest.mark.parametrize(
    "tiny",
    [replace(WIDE, layers=11), Tiny(vocabulary=300, tied=True)],
    ids=["wide", "narrow"],
)
def test_llama_quantize_chooses_the_same_formats_and_llama_cpp_runs_ours(tmp_path, tiny, mix):
    source = tiny.write_gguf(tmp_path / "a.gguf", "f16")
    quantize_model(source, ours := tmp_path / "ours.gguf", mix)
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", mix)
    assert formats(ours) == formats(theirs)
    wanted, floats = tensors(theirs), tensors(source)
    for name, tensor in tensors(ours).items():
        if tensor.tensor_type.name in ("Q4_K", "Q5_K", "Q6_K", "Q5_0"):
            mine, other = (
                nmse(gguf.dequantize(each.data, each.tensor_type), floats[name].data)
                for each in (tensor, wanted[name])
            )
            assert mine < other, name
        else:
            assert bytes(tensor.data) == bytes(wanted[name].data), name
    # llama.cpp rounds the activations too, so its logits are only near those of the same weights.
    with kp.using("fallback"):
        assert nmse(llama_cpp.logits(ours, IDS), Model.load(ours).logits(IDS)) < 2e-3
