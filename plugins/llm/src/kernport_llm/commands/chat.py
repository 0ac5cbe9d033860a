"""`kernport chat`: a conversation in the terminal."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import click

import kernport as kp
from kernport.errors import unknown
from kernport_llm.arguments import ContextFull
from kernport_llm.commands import common

if TYPE_CHECKING:
    from kernport_llm.model import Model

_HELP = (
    "Enter sends a message, and Alt-Enter starts a new line. Ctrl-C stops an answer. "
    "/clear forgets the conversation, /help shows this, and /exit or Ctrl-D leaves."
)
_COMMANDS = {
    spelling: names.split()[0]
    for names in ("/clear /new /reset", "/exit /quit /bye", "/help /?")
    for spelling in names.split()
}
# A path, such as /etc/hosts, is no command.
_COMMAND = re.compile(r"\s*(?P<escape>/?)(?P<line>(?P<name>/(\?|[a-zA-Z][\w-]*))(\s.*)?)", re.S)
_MAKE_ROOM = "/clear starts a new conversation, and --context sets the limit"

Message = dict[str, str]


@click.command(epilog=_HELP)
@common.model_argument
@common.system_option
@click.option("--max-tokens", type=int, help="The longest answer. [default: as long as fits]")
@common.sampling_options
@common.load_options
def chat(
    source: str,
    system: str | None,
    quantize: str | None,
    context: int | None,
    device: str | None,
    **options: Any,
) -> None:
    """Talk with a language model.

    MODEL is a GGUF file, a folder of safetensors, or a name on the Hugging Face Hub. From a pipe,
    each line is a message. Sampling is the model's own unless set here.
    """
    from kernport_llm.model import Model

    model = Model.load(source, quantize=quantize, device=device, context=context)
    opening = [] if system is None else [{"role": "system", "content": system}]
    # Bad options, or a template that fails, show before the user has typed anything.
    model.chat([*opening, {"role": "user", "content": "Hi"}], **options).close()

    interactive = sys.stdin.isatty()
    messages = opening
    for line in _typed_lines() if interactive else _piped_lines():
        try:
            match _parse(line):
                case "/exit", _:
                    return
                case "/clear", _:
                    messages = opening
                case "/help", _:
                    click.echo(_HELP, err=True)
                case _, text if text.strip():
                    messages = _take_turn(model, messages, text, options)
        except kp.KernportError as error:
            if not interactive:
                raise
            advice = f": {_MAKE_ROOM}" if isinstance(error, ContextFull) else ""
            click.echo(f"{error}{advice}", err=True)


def _parse(line: str) -> tuple[str | None, str]:
    """A command, or else the text of a message."""
    if not (found := _COMMAND.fullmatch(line)):
        return None, line
    if found["escape"]:
        return None, found["line"]
    name, advice = found["name"], f"to send this as a message, start it with /{found['name']}"
    if name.lower() not in _COMMANDS:
        raise kp.InvalidArgument(f"{unknown('command', name, _COMMANDS)} ({advice})")
    if line.strip() != name:
        raise kp.InvalidArgument(f"{name} takes nothing after it ({advice})")
    return _COMMANDS[name.lower()], ""


def _take_turn(
    model: "Model", messages: list[Message], line: str, options: dict[str, Any]
) -> list[Message]:
    """The conversation after this line and its answer, or as much of that as Ctrl-C let come."""
    asked, pieces = [*messages, {"role": "user", "content": line}], []
    try:
        with closing(model.chat(asked, **options)) as answer:
            for piece in answer:
                pieces.append(piece)
                common.show(piece)
        common.show("\n")
        common.explain_end(answer, model.context)
    except KeyboardInterrupt:
        common.show("\n")
        if not pieces:
            return messages
    return [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _typed_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # With the answers redirected to a file, the typing stays on the screen.
    screen = create_output(always_prefer_tty=True)
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=screen)
    click.echo(_HELP, err=True)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt()


def _piped_lines() -> Iterator[str]:
    try:
        for line in io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig"):
            if "\0" in line:
                raise kp.FormatError("the input holds NUL bytes, so it is not UTF-8 text")
            yield line.removesuffix("\n")
    except UnicodeDecodeError as error:
        raise kp.FormatError(f"the input is not UTF-8 text: {error}") from error
