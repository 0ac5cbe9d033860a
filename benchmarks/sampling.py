"""What each way of sampling costs a token, and how long a GGUF file's tokenizer takes to build.

python benchmarks/sampling.py [FILE.gguf ...]
"""

from functools import partial
from pathlib import Path
from timeit import repeat, timeit

import click
import numpy as np
from tabulate import tabulate

from kernport_llm.files.gguf import read_gguf
from kernport_llm.sampling import Sampler
from kernport_llm.text.from_gguf import tokenizer_from_gguf

VOCABULARIES = 32_000, 151_936, 262_144
WAYS = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top-k, top-p": {"temperature": 0.8, "top_k": 40, "top_p": 0.95},
    "top-k, top-p, penalty": {
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.95,
        "repetition_penalty": 1.1,
    },
    "top-p": {"temperature": 0.8, "top_p": 0.95},
    "min-p": {"temperature": 0.8, "min_p": 0.05},
}


def microseconds(vocabulary: int, options: dict[str, float]) -> float:
    rng = np.random.default_rng(0)
    logits = 3 * rng.standard_normal(vocabulary, np.float32)
    sample = Sampler(rng.integers(vocabulary, size=1000, dtype=np.int32), seed=0, **options)
    return min(repeat(partial(sample, logits), number=100, repeat=3)) / 100 * 1e6


@click.command(help=__doc__)
@click.argument("files", nargs=-1, type=click.Path(exists=True, path_type=Path))
def main(files: tuple[Path, ...]) -> None:
    rows = [[way, *(microseconds(size, WAYS[way]) for size in VOCABULARIES)] for way in WAYS]
    click.echo(tabulate(rows, ["µs a token", *VOCABULARIES], "github", floatfmt=".0f"))
    for file in files:
        seconds = timeit(partial(tokenizer_from_gguf, read_gguf(file).metadata), number=1)
        click.echo(f"{file.name}: tokenizer built in {seconds:.2f} s")


if __name__ == "__main__":
    main()
