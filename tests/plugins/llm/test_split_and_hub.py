"""Models in several GGUF files, and GGUF files by their names on the hub."""

import shutil

import gguf
import numpy as np
import pytest

import kernport as kp
from kernport_llm import Model
from tests import llama_cpp
from tests.helpers import symlink
from tests.plugins.llm.tiny import Tiny

IDS = [5, 6, 7]


def split(folder, per_shard=8, **options):
    folder.mkdir(parents=True, exist_ok=True)
    Tiny().write_gguf(folder / "tiny.gguf", split_max_tensors=per_shard, **options)
    return sorted(folder.glob("tiny-*.gguf"))


def assert_same(source, model):
    found = Model.load(source)
    np.testing.assert_array_equal(found.logits(IDS), model.logits(IDS))
    assert found.tokenize("hello") == model.tokenize("hello")


@pytest.mark.parametrize("options", [{}, {"small_first_shard": True}], ids=str)
def test_any_shard_stands_for_the_whole(tmp_path, model, options):
    shards = split(tmp_path, **options)
    assert len(shards) == 3 + len(options)
    for shard in shards:
        assert_same(shard, model)


@pytest.mark.slow
def test_shards_from_llama_gguf_split(tmp_path, tiny_gguf, model):
    llama_cpp.program("llama-gguf-split", "--split-max-tensors", 8, tiny_gguf, tmp_path / "tiny")
    assert_same(tmp_path / "tiny-00001-of-00003.gguf", model)
    merged = tmp_path / "merged-00001-of-00003.gguf"  # It keeps its split keys, with a count of 0.
    llama_cpp.program("llama-gguf-split", "--merge", tmp_path / "tiny-00001-of-00003.gguf", merged)
    assert_same(merged, model)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "lacks the shard 'tiny-00002-of-00003.gguf'"),
        (lambda path: path.write_bytes(path.read_bytes()[:-999]), "00002-of-00003.gguf is cut"),
        (lambda path: path.write_text("<html>"), "00002-of-00003.gguf is not.*web page"),
        (
            lambda path: shutil.copy(path.with_name("tiny-00003-of-00003.gguf"), path),
            "do not belong together",
        ),
        (lambda path: shutil.copy(split(path.parent / "b", 9)[1], path), "do not belong together"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, spoil, message):
    first, second, _ = split(tmp_path)
    spoil(second)
    with pytest.raises(kp.KernportError, match=message):
        Model.load(first)


def test_a_tensor_in_two_shards(tmp_path):
    first, second, _ = split(tmp_path)
    second.write_bytes(second.read_bytes().replace(b"blk.1.attn_q.", b"blk.0.attn_q."))
    assert "blk.0.attn_q.weight" in [tensor.name for tensor in gguf.GGUFReader(second).tensors]
    with pytest.raises(kp.FormatError, match=r"earlier shard has 'blk\.0\.attn_q"):
        Model.load(first)


def test_a_renamed_shard(tmp_path):
    with pytest.raises(kp.FileError, match=r"one of 3 shards.*-00001-of-00003\.gguf"):
        Model.load(split(tmp_path)[0].rename(tmp_path / "model.gguf"))


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The files of "owner/tiny" in a cache that the hub's own client reads, offline."""
    repository, commit = tmp_path / "cache/models--owner--tiny", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    (folder := repository / "snapshots" / commit).mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return folder


def test_a_gguf_file_on_the_hub(snapshot, tiny_gguf, model, tmp_path):
    shutil.copy(tiny_gguf, snapshot / "tiny.Q4_0.gguf")
    (tmp_path / "owner").mkdir()  # With a colon, the name is not taken for a slip in a path.
    assert_same("owner/tiny:tiny.Q4_0.gguf", model)


def test_shards_on_the_hub_are_links_to_files_of_other_names(snapshot, model, tmp_path):
    shards = split(snapshot / "F32")
    for index, shard in enumerate(shards):
        symlink(shard, shard.rename(tmp_path / f"blob{index}"))
    assert_same("owner/tiny:F32/tiny-00001-of-00003.gguf", model)
    shards[2].unlink()
    with pytest.raises(kp.FileError, match="did not supply it: HF_HUB_OFFLINE is set"):
        Model.load("owner/tiny:F32/tiny-00001-of-00003.gguf")


@pytest.mark.usefixtures("snapshot")
@pytest.mark.parametrize("file", ["Q4_K_M", "config.json", "../tiny.gguf", "/tiny.gguf"])
def test_what_follows_the_colon_is_a_gguf_file_in_the_repository(file):
    with pytest.raises(kp.InvalidArgument, match="does not name a GGUF file"):
        Model.load(f"owner/tiny:{file}")
