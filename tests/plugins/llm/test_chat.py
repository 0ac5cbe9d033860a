"""`kernport chat`, through a pipe and in a terminal."""

import sys
from unittest.mock import patch

import pytest
from click.testing import CliRunner

import kernport as kp
from kernport_llm import Model
from kernport_llm.commands import chat, common
from kernport_llm.runner import Runner
from tests.helpers import environment
from tests.plugins.llm.tiny import Tiny

SYSTEM = {"role": "system", "content": "Be brief."}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def talk(path, lines, *options):
    """The result, and the messages that the model was last given."""
    with patch.object(Model, "chat", autospec=True, side_effect=Model.chat) as spy:
        result = CliRunner().invoke(chat, [str(path), "--max-tokens=6", *options], input=lines)
    return result, spy.call_args.args[1]


def interrupting(function, call):
    """The function, but Ctrl-C arrives during that call of it."""
    calls = iter(range(1, 9999))

    def interrupted(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return function(*arguments)

    return interrupted


def test_each_answer_follows_the_whole_conversation(tiny_gguf, model):
    result, messages = talk(tiny_gguf, b"\xef\xbb\xbfone\r\n\r\ntwo", "--system=Be brief.")
    first = "".join(model.chat([SYSTEM, user("one")], max_tokens=6))
    assert messages == [SYSTEM, user("one"), assistant(first), user("two")]
    second = "".join(model.chat(messages, max_tokens=6))
    assert (result.exit_code, result.stdout_bytes.decode()) == (0, f"{first}\n{second}\n")


def test_clear_keeps_the_system_prompt_and_exit_leaves(tiny_gguf):
    _, messages = talk(tiny_gguf, "one\n/clear\n/etc/hosts\n/exit\nthree\n", "--system=Be brief.")
    assert messages == [SYSTEM, user("/etc/hosts")]


def test_commands_do_not_reach_the_model_unless_escaped(tiny_gguf):
    result, messages = talk(tiny_gguf, "/help\n /? \n//no_think now\n// a\n/QUIT\nthree\n")
    assert result.stderr.count("/clear forgets") == 2
    assert messages[::2] == [user("/no_think now"), user("// a")]


@pytest.mark.parametrize(
    ("line", "message"),
    [("/claer", "did you mean '/clear'"), ("/set x 1", "//set"), ("/clear all", "nothing after")],
)
def test_a_line_that_only_looks_like_a_command_is_refused(tiny_gguf, line, message):
    result, _ = talk(tiny_gguf, line)
    assert message in str(result.exception)
    assert result.stdout == ""


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_pipe_in_another_encoding_is_refused(tiny_gguf, encoding):
    text = "hello\n" if encoding == "utf-16-le" else "café\n"
    assert "not UTF-8" in str(talk(tiny_gguf, text.encode(encoding))[0].exception)


def test_an_interrupted_answer_stays_in_the_conversation(tiny_gguf, model, monkeypatch):
    pieces = list(model.chat([user("one")], max_tokens=6))
    assert len(pieces) > 2
    monkeypatch.setattr(common, "show", interrupting(common.show, 2))
    result, messages = talk(tiny_gguf, "one\ntwo\n")
    assert messages == [user("one"), assistant("".join(pieces[:2])), user("two")]
    assert result.stdout_bytes.decode().endswith("".join(model.chat(messages, max_tokens=6)) + "\n")


def test_a_message_interrupted_before_any_answer_is_taken_back(tiny_gguf, monkeypatch):
    monkeypatch.setattr(Runner, "read_prompt", interrupting(Runner.read_prompt, 2))
    result, messages = talk(tiny_gguf, "one\ntwo\nthree\n")
    assert result.exit_code == 0
    assert [each["content"] for each in messages[::2]] == ["one", "three"]


def test_through_a_pipe_a_full_context_is_an_error(tiny_gguf):
    result, _ = talk(tiny_gguf, "one\ntwo\n", "--context=24", "--max-tokens=99")
    assert "the context of 24 tokens is full" in result.stderr
    assert isinstance(result.exception, kp.InvalidArgument)
    assert "the context of 24 has room" in str(result.exception)


@pytest.mark.parametrize(
    ("tiny", "option", "message"),
    [(Tiny(template=None), "--seed=0", "no chat template"), (Tiny(), "--top-p=7", "top_p")],
)
def test_what_cannot_work_fails_before_any_message(tmp_path, tiny, option, message):
    result, _ = talk(tiny.write_gguf(tmp_path / "tiny.gguf"), "", option)
    assert isinstance(result.exception, kp.KernportError)
    assert message in str(result.exception)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_in_a_terminal(tmp_path):
    import pexpect

    # This template shows the conversation when asked to, and this model has no end tokens.
    template = (
        "{% if messages[-1].content == '?' %}"
        "{{ raise_exception(messages[:-1:2] | map(attribute='content') | list | tojson) }}"
        "{% endif %}{{ messages[-1].content }}"
    )
    tiny = Tiny(template=template, context=200_000)
    metadata = {"tokenizer.ggml.eos_token_id": None, "tokenizer.ggml.token_type": [1] * 300}
    path = tiny.write_gguf(tmp_path / "tiny.gguf", metadata=metadata)
    variables = environment(TERM="xterm", PROMPT_TOOLKIT_NO_CPR=1)
    arguments = ["-m", "kernport", "chat", str(path), "--temperature=5", "--top-k=0", "--seed=0"]

    with pexpect.spawn(sys.executable, arguments, env=variables, timeout=120) as terminal:
        terminal.delaybeforesend = None

        def press(keys):
            terminal.expect_exact("\x1b[?2004h")  # The editor is ready, and takes pasted text.
            terminal.send(keys)
            terminal.expect_exact("\x1b[?2004l")

        def ask(keys):
            press(keys + "\r")
            terminal.expect(rb"(?s).{100}")
            terminal.sendintr()

        ask("hllo\x01\x06e")  # Ctrl-A and Ctrl-F move the cursor.
        press("never sent\x03")
        ask("\x1b[A again")  # up
        ask("\x1b[200~two\rlines\x1b[201~\x1b\rand more")  # a paste, then Alt-Enter
        press("?\r")
        terminal.expect_exact(r'["hello", "hello again", "two\nlines\nand more"]')
        press("\x04")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0


def test_in_a_terminal_a_full_context_can_be_cleared(tiny_gguf, monkeypatch):
    command = sys.modules[chat.callback.__module__]
    monkeypatch.setattr(command, "_typed_lines", lambda: ["one", "two", "/clear", "the"])
    with patch("click.testing._NamedTextIOWrapper.isatty", return_value=True):
        result, messages = talk(tiny_gguf, "", "--context=24", "--max-tokens=99")
    assert "/clear starts a new conversation" in result.stderr
    assert (result.exit_code, messages) == (0, [user("the")])
