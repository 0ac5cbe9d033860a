"""`kernport generate`: one answer to one prompt."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from time import perf_counter

import click

import kernport as kp
from kernport_llm.commands.common import load_options, model_argument
from kernport_llm.sampling import MAX_TOKENS


@click.command()
@model_argument
@click.argument("prompt")
@click.option("--max-tokens", default=MAX_TOKENS, show_default=True, help="The longest answer.")
@click.option("--temperature", default=0.0, show_default=True, help="0 takes the likeliest token.")
@click.option("--top-k", type=int, help="Sample from this many of the likeliest tokens.")
@click.option("--top-p", default=1.0, help="Sample from the likeliest tokens with this mass.")
@click.option("--seed", type=int, help="Make sampling repeatable.")
@load_options
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@click.option("--profile", is_flag=True, help="Time each operation, and print a table at the end.")
def generate(
    source: str,
    prompt: str,
    max_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float,
    seed: int | None,
    quantize: str | None,
    context: int | None,
    device: str,
    raw: bool,
    profile: bool,
) -> None:
    """Answer PROMPT with a language model.

    MODEL is a GGUF file, a folder of safetensors, or a name on the Hugging Face Hub.
    """
    from kernport_llm.model import Model

    model = Model.load(source, quantize=quantize, device=device, context=context)
    tokenizer = model.tokenizer
    chatting = tokenizer.chat_template is not None and not raw
    if chatting:
        ids = tokenizer.encode_chat([{"role": "user", "content": prompt}])
    else:
        ids = tokenizer.encode(prompt)
    tokens = model.generate_ids(
        ids, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )

    seconds: list[float] = []
    with kp.profile() if profile else nullcontext() as table:
        for piece in tokenizer.stream(_timed(tokens, seconds), not chatting and bool(prompt)):
            click.echo(piece, nl=False)
    click.echo()
    if table:
        click.echo(table, err=True)

    if len(seconds) == max_tokens:
        click.echo(f"stopped at --max-tokens {max_tokens}", err=True)
    elif len(ids) + len(seconds) == model.context:
        click.echo(f"stopped because the context of {model.context} tokens is full", err=True)
    # The first token comes out of the pass over the prompt, and each later one takes a step.
    if seconds:
        click.echo(_rate("prompt", len(ids), seconds[0]), err=True)
    if steps := seconds[1:]:
        click.echo(_rate("generation", len(steps), sum(steps)), err=True)


def _timed(tokens: Iterable[int], seconds: list[float]) -> Iterator[int]:
    """Pass tokens through, and note in `seconds` how long each took to arrive."""
    start = perf_counter()
    for token in tokens:
        seconds.append(perf_counter() - start)
        yield token
        start = perf_counter()


def _rate(phase: str, tokens: int, seconds: float) -> str:
    return f"{phase}: {tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s"
