"""The `kernport` program. Plugins add commands through the `kernport_commands` hook."""

import io
import json
import sys
from collections import Counter
from pathlib import Path

import click

from kernport import plugins
from kernport.errors import DTypeError, KernportError
from kernport.profiling import roofs_of
from kernport.routing import current_route, find_backend


@click.group()
@click.version_option(package_name="kernport")
def program() -> None:
    """Inference kernels for NumPy arrays on any processor."""


@program.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def backends(as_json: bool) -> None:
    """List the installed backends, and why any is unavailable."""
    from tabulate import tabulate

    rows = [
        {
            "name": backend.name,
            "priority": backend.priority,
            "available": backend.available,
            "details": backend.details if backend.available else None,
            "reason": backend.reason,
        }
        for backend in plugins.backends()
    ]
    click.echo(json.dumps(rows, indent=2) if as_json else tabulate(rows, "keys"))
    current_route()  # Raises if a setting names a backend that the list does not offer.


@program.command()
@click.option("--backend", "names", multiple=True, help="Check this one. [default: all available]")
@click.option("--verbose", "-v", is_flag=True, help="List every case, not only the failures.")
@click.option("--exhaustive", is_flag=True, help="Run every form of each operation. It is slow.")
def check(names: tuple[str, ...], verbose: bool, exhaustive: bool) -> None:
    """Run the conformance suite, which compares backends with float64 arithmetic."""
    from kernport.conformance import all_cases, check_case

    chosen = [*map(find_backend, names)] or [each for each in plugins.backends() if each.available]
    failed = False
    for backend in chosen:
        counts: Counter[str] = Counter()
        for case in all_cases():
            status, detail = check_case(backend, case, exhaustive)
            counts[status] += 1
            if verbose or status == "failed":
                click.echo(f"{backend.name}: {case.name}: {status}: {detail}")
        summary = (f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
        click.echo(f"{backend.name}: {', '.join(summary)}")
        failed |= counts["failed"] > 0
    sys.exit(failed)


@program.command()
@click.option("--backend", "name", help="Time this one. [default: the highest available]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def bench(name: str | None, as_json: bool) -> None:
    """Time a backend against the fallback, and against this machine's measured roofs."""
    from tabulate import tabulate

    from kernport.bench import measure

    backend = find_backend(name) if name else current_route().backends[0]
    roofs = roofs_of(backend)
    rows = list(measure(backend, roofs))
    if as_json:
        click.echo(json.dumps({"backend": backend.name, "roofs": roofs, "results": rows}, indent=2))
        return
    for roof, rate in roofs.items():
        click.echo(f"{roof} roof: {rate / 1e9:.0f} {'GB' if roof == 'memory' else 'Gop'}/s")
    table = [
        [
            each["call"],
            each["backend"],
            each["seconds"] * 1e6,
            each["fallback_seconds"] / each["seconds"],
            each["share_of_roof"],
            each["roof"],
        ]
        for each in rows
    ]
    headers = "call", "backend", "µs", "speed-up", "share", "of roof"
    click.echo(tabulate(table, headers, floatfmt=("", "", ".1f", ".1f", ".0%"), maxcolwidths=[50]))


@program.command()
@click.argument("name")
def new_backend(name: str) -> None:
    """Start a backend: write a distribution that installs and passes into the folder NAME."""
    from kernport.scaffold import write_backend

    write_backend(name, Path(name))
    click.echo(f"Wrote {name}. Next:\n  pip install --editable ./{name}")
    click.echo(f"  kernport check --backend {name}")


def _check_command(offer: object) -> click.Command:
    if not isinstance(offer, click.Command):
        raise DTypeError(f"{offer!r} is not a click command")
    return offer


def main() -> None:
    # On Windows a pipe gets a code page, which lacks most characters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        for command in plugins.collect("kernport_commands", _check_command, program.commands):
            program.add_command(command)
        # On Windows click would otherwise turn a prompt of "*" or "%PATH%" into other text.
        program(prog_name="kernport", windows_expand_args=False)
    except KernportError as error:
        sys.exit(f"kernport: {' '.join(str(error).splitlines())}")
