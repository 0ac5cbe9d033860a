"""`kernport generate`: one answer to one prompt."""

import sys
from contextlib import nullcontext
from typing import Any, BinaryIO

import click

import kernport as kp
from kernport_llm.answer import MAX_TOKENS
from kernport_llm.commands import common, stdin


@click.command()
@common.model_argument
@click.argument("prompt", required=False)
@click.option(
    "--file", "-f", type=click.File("rb"), help="Read text from this file, or - for a pipe."
)
@common.encoding_option
@common.system_option
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the chat template.")
@click.option("--max-tokens", default=MAX_TOKENS, show_default=True, help="The longest answer.")
@common.sampling_options
@common.load_options
@click.option("--profile", is_flag=True, help="Time each operation, and print a table at the end.")
def generate(
    source: str,
    prompt: str | None,
    file: BinaryIO | None,
    encoding: str,
    system: str | None,
    raw: bool,
    quantize: str | None,
    context: int | None,
    device: str | None,
    profile: bool,
    **options: Any,
) -> None:
    """Answer PROMPT with a language model.

    MODEL is a GGUF file, a folder of safetensors, or a name on the Hugging Face Hub. Text from a
    pipe or from --file goes before PROMPT. Sampling is the model's own unless set here.
    """
    from kernport_llm.model import Model

    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw leaves out")
    prompt, gave_up = _read_prompt(prompt, file, encoding)
    model = Model.load(source, quantize=quantize, device=device, context=context)
    if raw or (model.tokenizer.chat_template is None and system is None):
        answer = model.generate(prompt, **options)
    elif not prompt.strip():
        raise kp.InvalidArgument("the prompt is empty")
    else:
        opening = [] if system is None else [{"role": "system", "content": system}]
        answer = model.chat([*opening, {"role": "user", "content": prompt}], **options)

    with kp.profile() if profile else nullcontext() as table:
        for piece in answer:
            common.show(piece)
    common.show("\n")
    if table:
        click.echo(table, err=True)

    common.explain_end(answer, model.context)
    # The first token comes out of the pass over the prompt, and each later one takes a step.
    if answer.seconds:
        click.echo(_rate("prompt", answer.prompt_tokens, answer.seconds[0]), err=True)
    if steps := answer.seconds[1:]:
        click.echo(_rate("generation", len(steps), sum(steps)), err=True)
    if gave_up and stdin.is_ready() and sys.stdin.buffer.read(1):
        raise kp.InvalidArgument(
            "text came on standard input too late to be in the prompt: --file - waits for it"
        )


def _read_prompt(prompt: str | None, file: BinaryIO | None, encoding: str) -> tuple[str, bool]:
    """Standard input, the file and the argument in turn; and whether the first stayed silent."""
    if file is None and prompt in (None, "-"):
        if sys.stdin is None or (prompt is None and sys.stdin.isatty()):
            raise click.UsageError("give a PROMPT, a --file, or text through a pipe")
        file = sys.stdin.buffer
    files, gave_up = [file] if file else [], False
    if stdin.may_add_to(file):
        if stdin.is_being_read():
            click.echo("standard input is partly read, so the prompt goes without it", err=True)
        elif gave_up := not stdin.await_input():
            click.echo("nothing came on standard input, so the prompt goes without it", err=True)
        else:
            files.insert(0, sys.stdin.buffer)
    # Editors and `echo` end the last line, but a model would take that for part of the prompt.
    texts = [common.read_text(each, encoding).removesuffix("\n") for each in files]
    return "\n\n".join(filter(None, [*texts, None if prompt == "-" else prompt])), gave_up


def _rate(phase: str, tokens: int, seconds: float) -> str:
    return f"{phase}: {tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s"
