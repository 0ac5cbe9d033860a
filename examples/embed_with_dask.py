"""Embeds a collection of texts, one to a line, with MiniLM on a Dask cluster.

python examples/embed_with_dask.py texts.txt vectors.npy

It needs `pip install distributed`. The cluster here is local, with one worker for each backend
that this machine has, to stand for machines of different kinds. `embed_file` takes any client.
"""

import argparse
from itertools import islice
from pathlib import Path

import numpy as np
from distributed import Client, Nanny, Scheduler, SpecCluster, as_completed, get_worker
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import kernport as kp
from kernport_onnx import InferenceSession

MODEL, WIDTH, MAX_TOKENS = "Xenova/all-MiniLM-L6-v2", 384, 256
TEXTS_TO_A_TASK, TEXTS_TO_A_RUN, TASKS_TO_A_WORKER = 128, 16, 3


def load():
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding()
    return tokenizer, InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))


def embed(texts, tokenizer, session):
    """A unit vector for each text. Texts of like length run together, to save on padding."""
    vectors = np.empty((len(texts), WIDTH), np.float32)
    order = np.argsort([len(text) for text in texts])
    for places in np.split(order, range(TEXTS_TO_A_RUN, len(order), TEXTS_TO_A_RUN)):
        encodings = tokenizer.encode_batch([texts[place] for place in places])
        ids = np.array([each.ids for each in encodings], np.int64)
        mask = np.array([each.attention_mask for each in encodings], np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        (states,) = session.run(None, feeds)
        vectors[places] = states.sum(1, where=mask[..., None] == 1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def embed_part(start, texts):
    """Each worker loads the model once, and its backend packs the weights for its own processor."""
    if not hasattr(worker := get_worker(), "minilm"):
        worker.minilm = load()
    x = np.ones((1, WIDTH), np.float32)
    return start, embed(texts, *worker.minilm), kp.which("linear", x, x)


def lines_of(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        yield from (line.rstrip("\n") for line in file)


def embed_file(client, source, destination):
    """Write the vectors as they come, yielding how many each time, and which backend made them.

    Only a few tasks exist at once, so the collection need not fit in memory. A task carries its
    own texts, so Dask can run it again elsewhere if its worker dies.
    """
    total = sum(1 for _ in lines_of(source))
    vectors = np.lib.format.open_memmap(destination, "w+", np.float32, (total, WIDTH))
    lines = lines_of(source)
    tasks = (
        client.submit(embed_part, start, [*islice(lines, TEXTS_TO_A_TASK)])
        for start in range(0, total, TEXTS_TO_A_TASK)
    )
    running = as_completed([*islice(tasks, TASKS_TO_A_WORKER * max(len(client.nthreads()), 1))])
    for task in running:
        start, part, backend = task.result()
        vectors[start : start + len(part)] = part
        running.update(islice(tasks, 1))
        yield len(part), backend
    vectors.flush()


def local_cluster(backends):
    """One worker for each backend, which only this machine can reach. They share its cores."""
    private = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    threads = str(max(kp.get_threads() // len(backends), 1))

    def worker(backend):
        environment = {"KERNPORT_BACKENDS": backend, "KERNPORT_THREADS": threads}
        return {"cls": Nanny, "options": {**private, "nthreads": 1, "env": environment}}

    scheduler = {"cls": Scheduler, "options": {**private, "port": 0}}
    return SpecCluster({backend: worker(backend) for backend in backends}, scheduler)


def main():
    from tqdm import tqdm

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("vectors", type=Path)
    arguments = parser.parse_args()
    backends = [each.name for each in kp.backends() if each.device is kp.HOST and each.available]
    with local_cluster(backends) as cluster, Client(cluster) as client, tqdm(unit="text") as bar:
        for done, backend in embed_file(client, arguments.texts, arguments.vectors):
            bar.set_postfix(backend=backend, refresh=False)
            bar.update(done)


if __name__ == "__main__":
    main()
