"""What people end up with in place of a model is named, and never crashes the loader."""

import gzip
import os
import struct
import sys
import tracemalloc
from collections import Counter

import gguf
import numpy as np
import pytest
import safetensors.numpy

import kernport as kp
from kernport_llm import Model
from tests.helpers import run
from tests.llama_cpp import ROOT
from tests.plugins.llm.members import FAMILIES, OPTIONS
from tests.plugins.llm.tiny import Tiny

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64)


@pytest.fixture
def files(write):
    """A model's source, and the file that has its weights."""
    source = write(Tiny())
    return source, source / "model.safetensors" if source.is_dir() else source


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"\xef\xbb\xbf" + LFS_POINTER.replace(b"\n", b"\r\n"), "Git LFS pointer"),
        (b"\n" * 100 + b"<!DOCTYPE html>", "web page"),
        (b"<HTML><HEAD><TITLE>403</TITLE>", "web page"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied', "web page"),
        (b'{"error":"Invalid credentials"}', "error message"),
        (b"Entry not found", "error message"),
        (struct.pack("<I", 0x67676D6C), "old GGML"),
        (struct.pack("<II", 0x67676D66, 1), "old GGML"),
        (struct.pack("<II", 0x67676A74, 3), "old GGML"),
        (b"PK\x03\x04", "zip archive"),
        (gzip.compress(b"GGUF"), "gzip"),
        (bytes(4096), "download that did not finish"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_something_else_in_place_of_the_weights(files, content, message):
    source, weights = files
    weights.write_bytes(content)
    with pytest.raises(kp.FormatError, match=f"{weights.name} is not a .*{message}"):
        Model.load(source)


@pytest.mark.parametrize("kept", [0.001, 0.5, 0.999])
def test_a_download_that_stopped(files, kept):
    source, weights = files
    os.truncate(weights, int(weights.stat().st_size * kept))
    with pytest.raises(kp.FormatError, match=f"{weights.name} is cut short, like a download"):
        Model.load(source)


def test_a_download_that_stopped_in_a_file_of_the_full_size(files):
    source, weights = files
    size = weights.stat().st_size
    os.truncate(weights, size // 2)
    os.truncate(weights, size)
    with pytest.raises(kp.FormatError, match=r"only zeros from .* download that did not finish"):
        Model.load(source)


def test_rows_of_zeros_that_pad_a_vocabulary_are_no_damage(tmp_path):
    output = np.zeros((320, 64), np.float32)
    output[100] = 1
    path = Tiny().write_gguf(tmp_path / "a.gguf", tensors={"output.weight": output})
    assert gguf.GGUFReader(path).tensors[-1].name == "output.weight"
    assert np.flatnonzero(Model.load(path).logits([5])).tolist() == [100]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.safetensors.part", "model.safetensors.part is a download that did not finish"),
        ("pytorch_model.bin", "PyTorch checkpoint"),
    ],
)
def test_a_folder_with_something_else_for_weights(tmp_path, name, message):
    (Tiny().write_folder(tmp_path) / "model.safetensors").rename(tmp_path / name)
    with pytest.raises(kp.FileError, match=message):
        Model.load(tmp_path)


def test_a_safetensors_file_without_its_folder(tmp_path):
    with pytest.raises(kp.FormatError, match="it is safetensors; give the folder"):
        Model.load(Tiny().write_folder(tmp_path) / "model.safetensors")


def test_a_tensor_in_two_safetensors_shards(tmp_path):
    first, second = sorted(Tiny().write_folder(tmp_path, shards=2).glob("*.safetensors"))
    both = safetensors.numpy.load_file(first) | safetensors.numpy.load_file(second)
    safetensors.numpy.save_file(both, second)
    with pytest.raises(kp.FormatError, match="an earlier shard has"):
        Model.load(tmp_path)


def key(kind, *rest, codes=""):
    return struct.pack(f"<4sIQQQcI{codes}", b"GGUF", 3, 0, 1, 1, b"k", kind, *rest)


@pytest.mark.parametrize(
    "header",
    [
        struct.pack("<4sIQQ", b"GGUF", 3, 0, 1 << 24),
        struct.pack("<4sIQQ", b"GGUF", 3, 1 << 24, 0),
        key(8, 1 << 29, codes="Q"),
        key(9, 0, 1 << 27, codes="IQ"),
        key(9, 8, 1 << 24, codes="IQ"),
        key(9, 9, 1 << 22, codes="IQ"),
    ],
    ids=["keys", "tensors", "a string", "numbers", "strings", "arrays"],
)
def test_a_damaged_count_that_fits_in_a_large_file_allocates_nothing(tmp_path, header):
    (path := tmp_path / "sparse.gguf").write_bytes(header)
    os.truncate(path, 1 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(kp.FormatError, match="past the limit"):
            Model.load(path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def mutate(paths, trials, **variables):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces the limit on memory")
    command = sys.executable, "-m", "tests.plugins.llm.mutation", 0, trials, *paths
    threads = {"KERNPORT_THREADS": 1, "OPENBLAS_NUM_THREADS": 1}  # Their stacks count as memory.
    outcomes = Counter(run(*command, cwd=ROOT, **threads, **variables).stdout.split()[2::3])
    assert outcomes.keys() == {"ran", "refused"}
    assert outcomes.total() == trials * len(paths)


def test_mutated_gguf_files_run_or_are_refused(tmp_path):
    mutate([Tiny().write_gguf(tmp_path / "a.gguf")], 600, KERNPORT_BACKENDS="fallback")


@pytest.mark.slow
def test_and_so_are_those_of_other_families_on_native_kernels(tmp_path):
    members = [FAMILIES[name] for name in ("gpt2", "qwen3moe", "gemma3")]
    members += [OPTIONS["yarn"], OPTIONS["longrope"]]
    paths = [each.write_gguf(tmp_path / f"{at}.gguf", "q4_0") for at, each in enumerate(members)]
    mutate(paths, 200)
