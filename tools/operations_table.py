"""Prints the table in docs/operations.md of which backend runs what.

It needs every plugin installed, and none of their hardware.
"""

from collections import defaultdict

from tabulate import tabulate

import kernport as kp
from kernport.backend import FALLBACK, OPERATIONS
from kernport.conformance import CASES, example_calls


def table():
    functions = defaultdict(set)
    for case in CASES:
        functions[example_calls(case)[0].operation].add(case.function)
    backends = sorted((each for each in kp.backends() if each is not FALLBACK), key=str)
    rows = [
        [
            f"`{operation}`",
            " ".join(f"`{name}`" for name in sorted(functions[operation])),
            *("yes" if backend.implements(operation) else "" for backend in backends),
        ]
        for operation in OPERATIONS
    ]
    headers = "Method", "Functions", *(backend.name for backend in backends)
    text = tabulate(rows, headers, "github", stralign=None)
    return text.replace(text.splitlines()[1], "|" + " --- |" * len(headers))


if __name__ == "__main__":
    print(table())
