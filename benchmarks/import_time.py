"""How long `import kernport` takes beside `import numpy`. It should be at most 1.3 times as long.

python benchmarks/import_time.py
"""

import os
import subprocess
import sys
import tempfile
from statistics import median

import click
from tabulate import tabulate

PROGRAM = "from time import perf_counter as now; start = now(); import {}; print(now() - start)"
MODULES = "numpy", "kernport"


def seconds(module: str, bytecode: str) -> float:
    """In a new process that finds bytecode, as one does after `pip install`."""
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
    command = [sys.executable, "-c", PROGRAM.format(module)]
    return float(subprocess.check_output(command, env=environment))


@click.command(help=__doc__)
@click.option("--rounds", default=31, show_default=True, type=click.IntRange(1))
def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as bytecode:
        seconds("kernport", bytecode)  # Writes it.
        times = [[seconds(module, bytecode) for module in MODULES] for _ in range(rounds)]
    numpy, kernport = (1e3 * median(each) for each in zip(*times, strict=True))
    headers = "numpy, ms", "kernport, ms", "Ratio"
    click.echo(tabulate([[numpy, kernport, kernport / numpy]], headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
