"""Tokens a second through `Model.generate_ids`, timed in turn with llama.cpp's `llama-bench`.

python benchmarks/language_models.py --llama-bench PATH MODEL.gguf ...
"""

import json
import subprocess
import time
from pathlib import Path
from statistics import median

import click
import numpy as np
from tabulate import tabulate

import kernport as kp
from kernport_llm import Model

rng = np.random.default_rng(0)


def time_kernport(model: Model, prompt: int, generated: int) -> tuple[float, float]:
    """Prefill is the wait for the first token. Decode starts from a one-token prompt."""

    def stamps(length: int, tokens: int) -> list[float]:
        ids = rng.integers(100, 10_000, length).tolist()
        start = time.perf_counter()
        stream = model.generate_ids(ids, max_tokens=tokens, temperature=0, ignore_eos=True)
        return [time.perf_counter() - start for _ in stream]

    (first,), decode = stamps(prompt, 1), stamps(1, generated + 1)
    return prompt / first, generated / (decode[-1] - decode[0])


def time_llama_cpp(
    program: Path, file: Path, threads: int, prompt: int, generated: int
) -> tuple[float, float]:
    options = {"-m": file, "-t": threads, "-p": prompt, "-n": generated, "-fa": 1, "-r": 1}
    command = [str(program), "-o", "json", *(str(x) for pair in options.items() for x in pair)]
    prefill, decode = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return prefill["avg_ts"], decode["avg_ts"]


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--llama-bench", required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--threads", default=2, show_default=True)
@click.option("--prompt", default=512, show_default=True, help="Tokens to prefill.")
@click.option("--generate", default=32, show_default=True, help="Tokens to decode.")
@click.option("--rounds", default=5, show_default=True, help="The table shows their median.")
def main(
    files: tuple[Path, ...],
    llama_bench: Path,
    threads: int,
    prompt: int,
    generate: int,
    rounds: int,
) -> None:
    kp.set_threads(threads)
    table = []
    for file in files:
        model = Model.load(file)
        time_kernport(model, prompt, generate)  # llama-bench warms up too.
        ours, theirs = [], []
        for _ in range(rounds):
            ours.append(time_kernport(model, prompt, generate))
            theirs.append(time_llama_cpp(llama_bench.absolute(), file, threads, prompt, generate))
        for phase, name in enumerate([f"prefill {prompt}", f"decode {generate}"]):
            rate, peer = (median(each[phase] for each in runs) for runs in (ours, theirs))
            table.append([file.stem, name, rate, peer, rate / peer])
    headers = ["Model", "Phase", "kernport", "llama.cpp", "Ratio"]
    print(tabulate(table, headers, "github", floatfmt=["", "", ".1f", ".1f", ".2f"]))


if __name__ == "__main__":
    main()
