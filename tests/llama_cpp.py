"""Runs the llama.cpp that tools/make-llama-cpp has fetched.

A missing tool fails a test, and never skips it.
"""

import json
import re
import sys
import tempfile
from functools import cache
from pathlib import Path

import cffi
import numpy as np

import kernport as kp
from tests.helpers import run

ROOT = Path(__file__).parents[1]
BUILD = ROOT / ".llama-cpp/build"
SOURCE = ROOT / ".llama-cpp/source"

# What we use of llama.h. Fields that keep their defaults are only given their room.
_INTERFACE = """
typedef struct { uint64_t unchanged[9]; } model_params;
typedef struct {
    uint32_t n_ctx, n_batch, n_ubatch, unchanged[8];
    int32_t flash_attn_type;
    uint64_t unchanged_too[6];
    int32_t type_k, type_v;
    uint64_t rest[5];
} context_params;
typedef struct { int32_t n_tokens; int32_t *token; void *unchanged[4]; int8_t *logits; } batch;

void llama_backend_init(void);
model_params llama_model_default_params(void);
context_params llama_context_default_params(void);
void *llama_model_load_from_file(const char *path, model_params);
void *llama_init_from_model(void *model, context_params);
void *llama_model_get_vocab(void *model);
int32_t llama_vocab_n_tokens(void *vocab);
void llama_set_n_threads(void *context, int32_t for_one_token, int32_t for_many);
batch llama_batch_get_one(int32_t *tokens, int32_t count);
int32_t llama_decode(void *context, batch);
float *llama_get_logits(void *context);
"""


def program(name, *arguments):
    """Run one of llama.cpp's programs, such as llama-gguf-split."""
    return run(_fetched(f"bin/{name}"), *arguments)


def quantize(source, target, format):
    """Write `source` to `target` in a format such as "q4_k_m"."""
    program("llama-quantize", source, target, format.upper())
    return target


def quantize_rows(x, format):
    """The bytes that ggml makes of a float32 matrix, in a format such as "q4_k"."""
    (ffi, ggml), layout = _ggml(), kp.FORMATS[format]
    data = np.empty((len(x), layout.row_bytes(x.shape[1])), np.uint8)
    buffers = ffi.from_buffer("float[]", x), ffi.from_buffer(data)
    ggml.ggml_quantize_chunk(layout.ggml_type, *buffers, 0, *x.shape, ffi.NULL)
    return data


def perplexity(model, text_path, context=512, chunks=-1):
    options = "--ctx-size", context, "--batch-size", context, "--chunks", chunks, "--no-warmup"
    options += "--threads", kp.get_threads()
    done = program("llama-perplexity", "--model", model, "--file", text_path, *options)
    return float(re.search(r"Final estimate: PPL = (\S+)", done.stdout + done.stderr)[1])


def tokenize(model, text):
    """The ids of `text`, without BOS."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "text")).write_bytes(text.encode())
        options = "--file", file, "--ids", "--no-bos", "--no-escape", "--log-disable"
        return json.loads(program("llama-tokenize", "--model", model, *options).stdout)


def end_ids(model):
    """The tokens that end generation."""
    done = program("llama-tokenize", "--model", model, "--prompt", "a")
    return {*map(int, re.findall(r"EOG token *= (\d+)", done.stdout + done.stderr))}


def logits(model, ids):
    """float32 (tokens, vocabulary), with a float32 KV cache.

    In a child process, because llama.cpp aborts on a model that it does not like.
    """
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "logits.npy")
        run(sys.executable, "-m", "tests.llama_cpp", Path(model).absolute(), result, *ids, cwd=ROOT)
        return np.load(result)


def _fetched(name):
    assert (BUILD / name).exists(), f"{BUILD / name} is missing; `make test-slow` fetches it"
    return BUILD / name


@cache  # The library aborts if it is unloaded and loaded again.
def _ggml():
    ffi = cffi.FFI()
    ffi.cdef("size_t ggml_quantize_chunk(int, float *, void *, int64_t, int64_t, int64_t, void *);")
    return ffi, ffi.dlopen(str(_fetched("lib/libggml-base.so")))


def _logits(path, ids):
    ffi = cffi.FFI()
    ffi.cdef(_INTERFACE)
    llama = ffi.dlopen(str(_fetched("lib/libllama.so")))
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    assert model, f"llama.cpp did not load {path}"

    settings = llama.llama_context_default_params()
    assert (settings.flash_attn_type, settings.type_k, settings.type_v) == (-1, 1, 1)  # auto, f16
    settings.n_ctx = settings.n_batch = settings.n_ubatch = max(len(ids), 256)
    settings.flash_attn_type = settings.type_k = settings.type_v = 0  # off, f32
    context = llama.llama_init_from_model(model, settings)
    assert context, f"llama.cpp did not make a context for {path}"
    llama.llama_set_n_threads(context, 1, 1)

    tokens, wanted = ffi.new("int32_t[]", ids), ffi.new("int8_t[]", [1] * len(ids))
    batch = llama.llama_batch_get_one(tokens, len(ids))
    batch.logits = wanted
    assert llama.llama_decode(context, batch) == 0
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    values = ffi.buffer(llama.llama_get_logits(context), 4 * len(ids) * vocabulary)
    return np.frombuffer(values, np.float32).reshape(len(ids), vocabulary)


if __name__ == "__main__":
    model, result, *ids = sys.argv[1:]
    np.save(result, _logits(model, [*map(int, ids)]))
