"""`kernport quantize`: a model as a smaller GGUF file."""

import signal
from pathlib import Path

import click

from kernport_llm.commands.common import FORMATS_HELP, model_argument


@click.command()
@model_argument
@click.argument("target", metavar="OUTPUT", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "--quantize",
    "mix",
    metavar="FORMAT",
    help=f"{FORMATS_HELP}.",
    default="q4_k_m",
    show_default=True,
)
@click.option("--overwrite", is_flag=True, help="Replace OUTPUT if it exists.")
@click.option("--requantize", is_flag=True, help="Accept a model that is already quantized.")
def quantize(source: str, target: Path, mix: str, overwrite: bool, requantize: bool) -> None:
    """Write MODEL to the GGUF file OUTPUT, with quantized weights."""
    from tqdm import tqdm

    from kernport_llm.quantize import quantize_model

    # Being told to stop then clears the unfinished file away, as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, before))

    with tqdm(unit=" tensors", disable=None, leave=False, delay=0.5) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        quantize_model(
            source, target, mix, overwrite=overwrite, requantize=requantize, progress=progress
        )
    click.echo(f"wrote {target}: {target.stat().st_size / 2**20:,.1f} MiB")
