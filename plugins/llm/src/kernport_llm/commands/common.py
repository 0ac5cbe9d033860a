"""What several commands share."""

import io
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import click

import kernport as kp

if TYPE_CHECKING:
    from kernport_llm.answer import Answer

LARGEST_TEXT = 64 << 20  # bytes
FORMATS_HELP = "A mix, q4_k_m or q5_k_m, or a format such as q4_0, q6_k, q8_0 or f16"

_ESCAPE = re.compile(r"\\([nrt\\]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})")

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _together(*decorators: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _unescaped(text: str) -> str:
    """Shells make a line break hard to type. Any other backslash stays as it is."""
    return _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), text)


model_argument = click.argument("source", metavar="MODEL")

quantize_option = click.option(
    "--quantize", metavar="FORMAT", help=f"Convert the weights. {FORMATS_HELP}."
)
device_option = click.option(
    "--device", help="Such as cpu. [default: an accelerator with room, or else cpu]"
)

#: The keywords of `Model.load`.
load_options = _together(
    quantize_option,
    click.option("--context", type=int, help="The most tokens in one sequence."),
    device_option,
)

#: Keywords of `Model.chat`. Those left out are the model's own.
sampling_options = _together(
    click.option("--temperature", type=float, help="0 takes the likeliest token."),
    click.option("--top-k", type=int, help="Sample from this many tokens; 0 for all."),
    click.option("--top-p", type=float, help="Sample from the likeliest tokens with this mass."),
    click.option("--min-p", type=float, help="Leave out tokens below this share of the likeliest."),
    click.option("--repetition-penalty", type=float, help="Above 1, discourage repeated tokens."),
    click.option("--seed", type=int, help="Make sampling repeatable."),
    click.option(
        "--stop",
        type=_unescaped,
        metavar="TEXT",
        multiple=True,
        help=r"End the answer before this text, in which \n is a line break. Repeatable.",
    ),
)

system_option = click.option("--system", metavar="TEXT", help="The system prompt.")

encoding_option = click.option(
    "--encoding", default="utf-8", show_default=True, help="Of text that has no byte order mark."
)


def read_text(file: BinaryIO, encoding: str = "utf-8") -> str:
    """The text in a file or pipe, as `click.File("rb")` opens it, with every line end as LF."""
    import webencodings

    name, data = getattr(file, "name", "the input"), file.read(LARGEST_TEXT + 1)
    if len(data) > LARGEST_TEXT:
        raise kp.InvalidArgument(f"{name} is larger than the limit of {LARGEST_TEXT >> 20} MiB")
    advice = "save it as UTF-8, or name its encoding, such as --encoding cp1252"
    try:
        text, _ = webencodings.decode(data, encoding, errors="strict")
    except LookupError as error:
        raise kp.InvalidArgument(f"unknown encoding {encoding!r}") from error
    except UnicodeDecodeError as error:
        raise kp.FormatError(f"{name}: {error}: {advice}") from error
    if "\0" in text:
        raise kp.FormatError(f"{name} holds NUL bytes, so it is not {encoding} text: {advice}")
    return io.StringIO(text, newline=None).read()


def show(piece: str) -> None:
    """Print part of an answer at once, in UTF-8, which has every character that it may hold."""
    click.echo(piece.encode(), nl=False)


def explain_end(answer: "Answer", context: int) -> None:
    if answer.reason == "max_tokens":
        click.echo(f"stopped at --max-tokens {len(answer.seconds)}", err=True)
    elif answer.reason == "context":
        click.echo(f"stopped because the context of {context} tokens is full", err=True)
