"""ONNX models beside onnxruntime, the two timed in turn.

python benchmarks/onnx_models.py [--measure speed|start-up] [--threads 2] [NAME ...]

Speed is of `run` in a warm session. Start-up is a whole process, from its launch to its first
result, with a warm kernel cache; peak memory is that process's, which needs Linux.
"""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import numpy as np
import onnx_zoo as zoo
import onnxruntime
from tabulate import tabulate

import kernport as kp
import kernport_onnx
from kernport.profiling import roofs_of, work_of
from kernport.routing import current_route
from kernport_onnx.importer import import_model

TEXTS = [(1, 16), (1, 128), (8, 128), (4, 512)]
IMAGES = [1, 4, 16]
PROMPTS = [16, 128, 512]
DECODED = 32

#: Longer than either runtime's idle threads spin, so that neither takes a core from the other.
PAUSE = 0.3

FIRST_RESULT = """
import sys, numpy, {package}
model, feeds, threads = sys.argv[1:]
options = {package}.SessionOptions()
options.intra_op_num_threads = int(threads)
{package}.InferenceSession(model, options).run(None, dict(numpy.load(feeds)))
with open("/proc/self/status") as status:
    print(next(line.split()[1] for line in status if line.startswith("VmHWM")), flush=True)
"""


def once(feeds, session):
    return session.run(None, feeds)[0]


def decode(results, session):
    for _ in range(DECODED):
        results = session.run(None, zoo.next_feeds(results))
    return results[0]


def workloads(name, peer):
    """For each: its name, a function of a session, how many runs that makes, and typical feeds."""
    if name == "distilgpt2":
        for length in PROMPTS:
            feeds = zoo.feeds(name, length=length)
            yield f"prefill {length}", partial(once, feeds), 1, feeds
            step = zoo.feeds(name, length=1, past=length + DECODED // 2)
            yield f"decode after {length}", partial(decode, peer.run(None, feeds)), DECODED, step
        return
    sizes = TEXTS if name.startswith("minilm") else [(batch,) for batch in IMAGES]
    for size in sizes:
        feeds = zoo.feeds(name, *size)
        yield " x ".join(map(str, size)), partial(once, feeds), 1, feeds


def seconds_of(work, session, least=0.3):
    time.sleep(PAUSE)
    work(session)
    times = []
    while sum(times) < least:
        start = time.perf_counter()
        work(session)
        times.append(time.perf_counter() - start)
    return median(times)


def seconds_at_roof(model, feeds, roofs):
    """Of the matrix products and convolutions alone, each at the roof that binds it."""
    calls = model.function.compile(*(feeds[each.name] for each in model.inputs)).calls
    limits = (work.limit(roofs) for work in map(work_of, calls) if work.products)
    return sum(limit[0] for limit in limits if limit)


def speed(name, threads, rounds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    path = zoo.model_path(name)
    sessions = [each.InferenceSession(path, options) for each in (kernport_onnx, onnxruntime)]
    model, roofs = import_model(path), roofs_of(current_route().backends[0])
    for label, work, runs, feeds in workloads(name, sessions[1]):
        found, wanted = (work(session).astype(np.float64) for session in sessions)
        trials = [[seconds_of(work, each) / runs for each in sessions] for _ in range(rounds)]
        ours, theirs = np.median(trials, axis=0)
        yield {
            "model": name,
            "input": label,
            "kernport ms": ours * 1e3,
            "onnxruntime ms": theirs * 1e3,
            "speed-up": theirs / ours,
            "% of roof": 100 * seconds_at_roof(model, feeds, roofs) / ours,
            "NMSE": f"{np.square(found - wanted).sum() / np.square(wanted).sum():.0e}",
        }


def first_result(package, bytecode, *arguments):
    """The seconds that it takes a new process, and that process's peak memory in MiB."""
    command = [sys.executable, "-c", FIRST_RESULT.format(package=package), *map(str, arguments)]
    # An installed package has its bytecode, whatever this shell says about writing that.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as process:
        kilobytes = int(process.stdout.readline())
        return time.perf_counter() - start, kilobytes / 1024


def start_up(name, threads, rounds):
    with TemporaryDirectory() as folder:
        np.savez(feeds := Path(folder, "feeds.npz"), **zoo.feeds(name))
        arguments = folder, zoo.model_path(name), feeds, threads
        _warming, *trials = [
            [first_result(package, *arguments) for package in ("kernport_onnx", "onnxruntime")]
            for _ in range(rounds + 1)
        ]
    (ours, our_memory), (theirs, their_memory) = np.median(trials, axis=0)
    yield {
        "model": name,
        "kernport s": ours,
        "onnxruntime s": theirs,
        "time ratio": ours / theirs,
        "kernport MiB": our_memory,
        "onnxruntime MiB": their_memory,
        "memory ratio": our_memory / their_memory,
    }


MEASURES = {"speed": speed, "start-up": start_up}


@click.command(help=__doc__)
@click.option("--measure", "measures", type=click.Choice([*MEASURES]), multiple=True)
@click.option("--threads", default=2, show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.argument("names", type=click.Choice(zoo.NAMES), nargs=-1)
def main(measures, threads, rounds, names):
    kp.set_threads(threads)
    for measure in measures or MEASURES:
        with click.progressbar(names or zoo.NAMES, label=measure, file=sys.stderr) as models:
            rows = [row for name in models for row in MEASURES[measure](name, threads, rounds)]
        click.echo(
            tabulate(
                rows, "keys", "github", floatfmt=".2f", disable_numparse=[6] * (measure == "speed")
            )
        )


if __name__ == "__main__":
    main()
