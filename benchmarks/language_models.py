"""Language models beside a native llama.cpp, the two timed in turn.

python benchmarks/language_models.py --llama-cpp BIN-FOLDER [--measure speed] MODEL.gguf ...
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import numpy as np
from tabulate import tabulate

import kernport as kp
from kernport_llm import Model

rng = np.random.default_rng(0)

FIRST_TOKEN = """
import sys
from kernport_llm import Model
next(Model.load(sys.argv[1]).generate_ids(range(100, 132), ignore_eos=True))
"""
SEQUENCES = 8


@dataclass
class Trial:
    """Each measure gives, by name, our figure and llama.cpp's. Every prompt is a fresh one."""

    file: Path
    programs: Path
    threads: int
    prompt: int
    generate: int
    depth: int

    @cached_property
    def model(self):
        return Model.load(self.file, context=self.depth + self.prompt + self.generate + 2)

    def speed(self, warming=False):
        """Prefill is the wait for the first token. Decode follows a prompt of `depth` tokens."""
        figures = {}
        if self.prompt:
            figures[f"prefill {self.prompt}"] = self.prompt / self._stamps(self.prompt, 1)[0]
        if self.generate:
            first, *_, last = self._stamps(max(self.depth, 1), self.generate + 1)
            figures["decode" + f" after {self.depth}" * bool(self.depth)] = self.generate / (
                last - first
            )
        if warming:
            return None
        options = "-p", self.prompt, "-n", self.generate, "-d", self.depth, "-r", 1, "-o", "json"
        theirs = json.loads(subprocess.check_output(self._command("bench", *options)))
        return {
            name: (figures[name], run["avg_ts"]) for name, run in zip(figures, theirs, strict=True)
        }

    def batch(self, warming=False):
        def seconds(tokens):
            prompts, start = rng.integers(100, 10_000, (SEQUENCES, 16)), time.perf_counter()
            self.model.generate_batch(prompts, max_tokens=tokens, ignore_eos=True)
            return time.perf_counter() - start

        ours = SEQUENCES * self.generate / (seconds(self.generate + 1) - seconds(1))
        options = "-npp", 16, "-ntg", self.generate, "-npl", SEQUENCES, "--output-format", "jsonl"
        printed = subprocess.run(
            self._command("batched-bench", *options), capture_output=True, text=True
        )
        theirs = next(
            line for line in (printed.stdout + printed.stderr).splitlines() if "speed_tg" in line
        )
        return {
            f"decode {SEQUENCES} sequences": (
                ours,
                json.loads(theirs[theirs.index("{") :])["speed_tg"],
            )
        }

    def start(self, warming=False):
        """Whole processes that load the model and read 32 tokens."""
        ours = [sys.executable, "-c", FIRST_TOKEN, self.file]
        theirs = _whole_process(self._command("bench", "-p", 32, "-n", 0, "-r", 1, "--no-warmup"))
        with TemporaryDirectory() as bytecode, TemporaryDirectory() as empty:
            # An installed package has its bytecode, whatever this shell says about writing that.
            variables = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
            variables["KERNPORT_THREADS"] = str(self.threads)
            _, warm = (_whole_process(ours, **variables) for _ in range(2))
            cold = _whole_process(ours, KERNPORT_CACHE=empty, **variables)
        return {
            "seconds, warm kernel cache": (warm[0], theirs[0]),
            "seconds, empty kernel cache": (cold[0], theirs[0]),
            "peak MB, warm kernel cache": (warm[1], theirs[1]),
        }

    def _stamps(self, length, tokens):
        ids, start = rng.integers(100, 10_000, length), time.perf_counter()
        stream = self.model.generate_ids(ids, max_tokens=tokens, ignore_eos=True)
        return [time.perf_counter() - start for _ in stream]

    def _command(self, program, *options):
        shared = "-m", self.file, "-t", self.threads, "-fa", 1
        return [
            str(each) for each in (self.programs.absolute() / f"llama-{program}", *shared, *options)
        ]


def _whole_process(command, **variables):
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | variables)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"{command[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--llama-cpp", "programs", required=True, type=click.Path(exists=True, path_type=Path)
)
@click.option("--measure", type=click.Choice(["speed", "batch", "start"]), default="speed")
@click.option("--threads", default=2, show_default=True)
@click.option("--prompt", default=512, show_default=True, help="Tokens to prefill.")
@click.option("--generate", default=32, show_default=True, help="Tokens to decode.")
@click.option("--depth", default=0, show_default=True, help="Tokens in the cache before decoding.")
@click.option("--rounds", default=3, show_default=True, help="The table shows their median.")
def main(files, measure, rounds, **settings):
    kp.set_threads(settings["threads"])
    table = []
    for file in files:
        run = getattr(Trial(file, **settings), measure)
        run(warming=True)  # llama-bench warms up too.
        results = [run() for _ in range(rounds)]
        for name in results[0]:
            ours, theirs = map(median, zip(*(each[name] for each in results), strict=True))
            table.append([file.stem, name, ours, theirs, ours / theirs])
    headers = "Model", "Measure", "kernport", "llama.cpp", "Ratio"
    print(tabulate(table, headers, "github", floatfmt=("", "", ".4g", ".4g", ".2f")))


if __name__ == "__main__":
    main()
