"""`kernport perplexity`: how well a model predicts a text."""

from typing import BinaryIO

import click

from kernport_llm.commands.common import (
    device_option,
    encoding_option,
    model_argument,
    quantize_option,
    read_text,
)


@click.command()
@model_argument
@click.argument("file", type=click.File("rb"))
@click.option("--context", default=512, show_default=True, help="The tokens in a chunk.")
@click.option("--chunks", type=int, help="Stop after this many.  [default: the whole text]")
@quantize_option
@device_option
@encoding_option
def perplexity(
    source: str,
    file: BinaryIO,
    context: int,
    chunks: int | None,
    quantize: str | None,
    device: str | None,
    encoding: str,
) -> None:
    """Measure MODEL's perplexity on the text in FILE, or in standard input for -.

    The text is cut into chunks, and the second half of each is scored, as by llama-perplexity.
    """
    from tqdm import tqdm

    from kernport_llm.model import Model
    from kernport_llm.perplexity import Perplexity, losses, split

    text = read_text(file, encoding)
    model = Model.load(source, quantize=quantize, device=device)
    runs = tqdm(split(model, text, context, chunks), unit=" chunks", disable=None, leave=False)
    value, error, tokens = Perplexity.of([losses(model, run) for run in runs])
    click.echo(f"perplexity {value:.4f} +/- {error:.4f} over {tokens:,} tokens")
