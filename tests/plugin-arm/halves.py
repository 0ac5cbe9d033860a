"""Prints the backend, its features and how many float16 results differ from NumPy's."""

import numpy as np

import kernport as kp

every = np.arange(2**16, dtype=np.uint16).view(np.float16)[:-3]  # Short of a whole vector.
shuffled = np.random.default_rng(0).permutation(every)
wrong = 0
for name in "add", "subtract", "multiply", "divide":
    with np.errstate(all="ignore"):
        found, wanted = (getattr(module, name)(every, shuffled) for module in (kp, np))
        wrong += np.sum((found != wanted) & ~(np.isnan(found) & np.isnan(wanted)))
backend = kp.routing.find_backend(kp.which("add", every, shuffled))
print(backend.name, sorted(backend.features), wrong)
