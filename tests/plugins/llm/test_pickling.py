"""Models in other processes."""

import copy
import multiprocessing
import pickle
import sys

import numpy as np
import pytest

import kernport as kp
from kernport_llm import Model
from tests.helpers import run
from tests.plugins.llm.tiny import Tiny

POOL = """
import multiprocessing, sys
from kernport_llm import Model

def work(model, prompt):
    return "".join(model.generate(prompt, max_tokens=5)), model.tokenizer

def task(model, prompt):
    text, tokenizer = work(model, prompt)
    kept.append(tokenizer)
    return text, len(set(kept))

kept = []
if __name__ == "__main__":
    model, prompts = Model.load(sys.argv[1]), ["hello", "the world", "in 2024"]
    expected = [(work(model, prompt)[0], 1) for prompt in prompts]
    with multiprocessing.get_context(sys.argv[2]).Pool(1) as pool:
        assert pool.starmap(task, [(model, prompt) for prompt in prompts], 1) == expected
    print("same")
"""


def test_a_pickle_is_small_and_keeps_how_the_model_was_loaded(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Model.load(write(Tiny()).name, quantize="q8_0", context=50)
    model.sampling["temperature"] = 0.5
    logits = model.logits(model.tokenize("hello"))
    data = pickle.dumps(model)
    assert len(data) < 1000

    monkeypatch.chdir(tmp_path.parent)
    for twin in (pickle.loads(data), copy.deepcopy(model)):
        np.testing.assert_array_equal(twin.logits(twin.tokenize("hello")), logits)
        assert (twin.context, twin.sampling) == (50, {"temperature": 0.5})


def test_a_pickle_does_not_turn_into_another_model(tmp_path):
    path = Tiny().write_gguf(tmp_path / "tiny.gguf")
    data = pickle.dumps(Model.load(path))
    Tiny(seed=1).write_gguf(tmp_path / "other.gguf").replace(path)
    with pytest.raises(kp.FileError, match="no longer holds"):
        pickle.loads(data)
    path.unlink()
    with pytest.raises(kp.FileError, match="no file"):
        pickle.loads(data)


@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_a_pools_worker_loads_a_model_once(tiny_gguf, tmp_path, method):
    (script := tmp_path / "pool.py").write_text(POOL)
    done = run(sys.executable, script, tiny_gguf, method)
    assert (done.stdout, done.stderr) == ("same\n", "")
