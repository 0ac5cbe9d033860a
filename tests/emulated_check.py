"""The program that `tests.emulation.check` runs in an emulated Python. It needs no pytest.

emulated_check.py MODELS-FOLDER START STEP    prints a report as JSON
"""

import json
import sys
from pathlib import Path

import numpy as np

import kernport as kp
from kernport.conformance import TABLE, check_case
from kernport_llm import Model

PROMPT, ANSWER = np.split(np.random.default_rng(0).integers(320, size=40, dtype=np.int32), [37])


def logits_of(file):
    """For a prompt in one pass, and then for an answer, token by token from the cache."""
    model = Model.load(file)
    with model._caches.borrow() as cache:
        passes = [
            model._runner.append(cache, ids, outputs=len(ids)) for ids in (PROMPT, *ANSWER[:, None])
        ]
    return {
        f"{file.stem} prefill": passes[0].tolist(),
        f"{file.stem} decode": np.concatenate(passes[1:]).tolist(),
    }


def all_logits(models):
    return {name: rows for file in models.glob("*.gguf") for name, rows in logits_of(file).items()}


def report(models, cases):
    name = kp.which("linear", np.ones((1, 32), "f"), kp.quantize(np.ones((1, 32), "f"), "q8_0"))
    backend = kp.routing.find_backend(name)
    return {
        "backend": name,
        "tier": backend.details,
        "features": sorted(backend.features),
        "reasons": {each.name: each.reason for each in kp.backends()},
        "outcomes": [(case.name, *check_case(backend, case)) for case in cases],
        "logits": all_logits(models),
        "imported_llvm": "llvmlite" in sys.modules,
    }


if __name__ == "__main__":
    models, start, step = sys.argv[1:]
    print(json.dumps(report(Path(models), TABLE[int(start) :: int(step)] if int(step) else [])))
