import os
import random
import signal
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from tests.helpers import backend_names, nmse, run

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
WORDS = ["a", "cat", "river", "2024", "naïve", "東京", "sleeps", "under", "bridge", "kernel"]


def write_texts(path, count):
    choices = random.Random(0)
    texts = [" ".join(choices.choices(WORDS, k=choices.randrange(6))) for _ in range(count - 1)]
    texts.append("long " * 1000)
    path.write_text("\n".join(texts), "utf-8")
    return texts


def by_onnxruntime(texts):
    """One text at a time, so with no padding."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    from examples.embed_with_dask import MODEL
    from tests.plugins.onnx.written import onnxruntime

    session = onnxruntime(hf_hub_download(MODEL, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    for text in texts:
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        feeds = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        mean = session.run(None, feeds)[0][0].mean(0)
        yield mean / np.linalg.norm(mean)


def test_the_dask_example_runs_as_a_script(tmp_path):
    texts = write_texts(tmp_path / "texts", 20)
    script = ROOT / "examples/embed_with_dask.py"
    run(sys.executable, script, "texts", "vectors.npy", cwd=tmp_path)
    assert nmse(np.load(tmp_path / "vectors.npy"), [*by_onnxruntime(texts)]) < 1e-10


@patch.dict(os.environ)  # Dask sets variables for its workers there.
def test_dask_workers_on_different_backends_survive_the_loss_of_one(tmp_path):
    from distributed import Client

    from examples.embed_with_dask import embed_file, local_cluster

    texts, backends = write_texts(tmp_path / "texts", 2000), backend_names()[:2]
    made, lost = Counter(), None
    with local_cluster(backends) as cluster, Client(cluster) as client:
        for done, backend in embed_file(client, tmp_path / "texts", tmp_path / "vectors.npy"):
            made[backend] += done
            busy = [worker for worker, tasks in client.processing().items() if tasks]
            if len(made) == 2 and busy and not lost:
                (lost,) = client.run(os.getpid, workers=busy[:1]).values()
                os.kill(lost, signal.SIGKILL)
    assert lost
    assert (made.keys(), made.total()) == ({*backends}, len(texts))
    vectors = np.load(tmp_path / "vectors.npy")
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)
    assert nmse(vectors[::-13], [*by_onnxruntime(texts[::-13])]) < 1e-10
