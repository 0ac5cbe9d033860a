"""Estimates the speed of the prefill tiles beside llama.cpp's, from their assembly. Nothing runs.

python -m benchmarks.inner_loops LLAMA_CPP_SOURCE

It needs the ziglang package, and llvm-mca and llvm-mc 22 on the PATH.
"""

import re
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory

import click
import numpy as np
from tabulate import tabulate

import kernport as kp
from benchmarks.inner_loops.cores import CORES, Core
from benchmarks.inner_loops.loops import Loop, inner_loop
from kernport_jit import CpuBackend
from kernport_jit.kernels.formats import FORMATS
from kernport_jit.kernels.prepared import packing_for
from kernport_jit.kernels.products import multiply_tiled
from tests.helpers import assembly_of


class Compiling(CpuBackend):
    name = "compiling"


def our_loop(core: Core, format: str) -> Loop:
    isa, matrix = replace(core.tier, triple=core.triple), np.ones((64, 64), np.float32)
    assembly = assembly_of(Compiling(isa), kp.linear, matrix, kp.quantize(matrix, format))
    packing = packing_for(isa, FORMATS[format])
    block = packing.tile.rows * packing.tile.panels * packing.lanes * packing.block
    return inner_loop(assembly, multiply_tiled.name, core.products[format].multiply, block)


def peer_loop(core: Core, format: str, source: Path) -> Loop:
    file, function, multiply = core.products[format].peer
    return inner_loop(cross_compiled(source, file, core.triple, core.name), function, multiply)


@cache
def cross_compiled(source: Path, file: str, triple: str, cpu: str) -> str:
    """As a native release build would compile it, by the clang in the ziglang package."""
    includes = [source / "ggml" / folder for folder in ("include", "src", "src/ggml-cpu")]
    command = [sys.executable, "-m", "ziglang", "cc" if file.endswith(".c") else "c++"]
    command += ["-target", triple, f"-mcpu={cpu.replace('-', '_')}", "-O3", "-g0", "-w"]
    command += ["-DNDEBUG", "-D_GNU_SOURCE", *(f"-I{folder}" for folder in includes)]
    with TemporaryDirectory() as folder:
        listing = Path(folder) / "listing.s"
        subprocess.run([*command, "-S", "-o", listing, includes[-1] / file], check=True)
        return re.sub(
            r"\.inst\s+(0x\w+)", lambda m: decoded(m[1], triple, cpu), listing.read_text()
        )


@cache
def decoded(word: str, triple: str, cpu: str) -> str:
    """An instruction that the source gives as a number, which llvm-mca would pass over."""
    return subprocess.check_output(
        ["llvm-mc", "--disassemble", f"-triple={triple}", f"-mcpu={cpu}"],
        input=" ".join(map(hex, int(word, 16).to_bytes(4, "little"))),
        text=True,
    ).splitlines()[-1]


@click.command(help=__doc__.splitlines()[0])
@click.argument("source", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(source: Path) -> None:
    for tool in "llvm-mca", "llvm-mc":  # Others model these cores differently, or not at all.
        if not which(tool) or b"version 22." not in subprocess.check_output([tool, "--version"]):
            raise click.ClickException(f"the first {tool} on the PATH must be of LLVM 22")
    rows = []
    for core in CORES:
        for format, product in core.products.items():
            loops = our_loop(core, format), peer_loop(core, format, source)
            ours, theirs = (each.products_per_cycle(core.triple, core.name) for each in loops)
            shares = (f"{rate:.1f} ({rate / product.peak:.1%})" for rate in (ours, theirs))
            spills = " / ".join(str(each.spills) for each in loops)
            rows.append([core.name, format, product.peak, *shares, f"{ours / theirs:.2f}", spills])
    headers = ["Core", "Weights", "Peak", "kernport", "llama.cpp", "Ratio", "Spills"]
    print("Products per cycle, as llvm-mca estimates them\n")
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
