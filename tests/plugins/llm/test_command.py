import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
from click.testing import CliRunner

import kernport as kp
from kernport_llm import Model
from kernport_llm.commands import chat, generate, perplexity, quantize, stdin
from tests.plugins.llm.tiny import Tiny

HELLO = [{"role": "user", "content": "hello"}]


def run(path, *options):
    return CliRunner().invoke(generate, [str(path), "hello", *options], catch_exceptions=False)


def chats():
    return patch.object(Model, "chat", autospec=True, side_effect=Model.chat)


def test_the_answer_goes_to_stdout_and_the_rates_to_stderr(tiny_gguf, model):
    result = run(tiny_gguf, "--max-tokens", "6")
    assert result.stdout == "".join(model.chat(HELLO, max_tokens=6)) + "\n"
    assert re.fullmatch(
        r"stopped at --max-tokens 6\n"
        r"prompt: \d+ tokens.*tokens/s\ngeneration: 5 tokens.*tokens/s\n",
        result.stderr,
    )


def test_raw_or_without_a_template_it_continues_the_prompt(tiny_gguf, model, tmp_path):
    expected = "".join(model.generate("hello", max_tokens=6)) + "\n"
    base = Tiny(template=None).write_gguf(tmp_path / "base.gguf")
    assert run(tiny_gguf, "--max-tokens=6", "--raw").stdout == expected
    assert run(base, "--max-tokens=6").stdout == expected


def test_options_reach_the_model(tiny_gguf):
    model = Model.load(tiny_gguf, quantize="q4_0", context=20)
    expected = "".join(model.chat(HELLO, temperature=2, top_k=50, top_p=0.9, seed=3))
    options = "--quantize=q4_0 --context=20 --temperature=2 --top-k=50 --top-p=0.9 --seed=3"
    result = run(tiny_gguf, *options.split())
    assert result.stdout == expected + "\n"
    assert "the context of 20 tokens is full" in result.stderr


def test_a_system_prompt_and_the_other_sampling_options(tiny_gguf, model):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    options = {"temperature": 1, "min_p": 0.2, "repetition_penalty": 2, "seed": 1, "max_tokens": 30}
    whole = "".join(model.chat(messages, **options))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    result = run(tiny_gguf, "--system=Be brief.", "--stop", whole[-4:], "--stop=never", *flags)
    assert result.stdout_bytes.decode() == whole[: whole.index(whole[-4:])] + "\n"


PROMPT = "Grüße,\n\nworld"


@pytest.mark.parametrize("way", ["file", "pipe", "dash"])
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (PROMPT.encode(), []),
        (f"{PROMPT}\n".replace("\n", "\r\n").encode("utf-8-sig"), []),
        (f"{PROMPT}\n".replace("\n", "\r\n").encode("utf-16"), []),
        (f"\ufeff{PROMPT}".replace("\n", "\r").encode("utf-16-be"), []),
        (PROMPT.encode("cp1252"), ["--encoding=cp1252"]),
    ],
    ids=["clean", "bom and crlf", "utf-16", "big-endian and cr", "cp1252"],
)
def test_a_prompt_reads_the_same_however_it_was_saved(tiny_gguf, tmp_path, way, data, options):
    (path := tmp_path / "prompt.txt").write_bytes(data)
    source = {"file": ["--file", str(path)], "pipe": [], "dash": ["-"]}[way]
    arguments = [str(tiny_gguf), "--max-tokens=0", *source, *options]
    with chats() as spy:
        result = CliRunner().invoke(generate, arguments, input=None if way == "file" else data)
    assert result.exit_code == 0
    assert spy.call_args.args[1] == [{"role": "user", "content": PROMPT}]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b"", [], "empty"),
        (PROMPT.encode("cp1252"), [], "--encoding"),
        ("hello".encode("utf-16-le"), [], "NUL"),
        (b"hello", ["--encoding=klingon"], "unknown encoding"),
        (b"hello", ["--raw", "--system=x"], "--raw"),
    ],
)
def test_a_bad_prompt_is_explained(tiny_gguf, data, options, message):
    result = CliRunner().invoke(generate, [str(tiny_gguf), *options], input=data)
    assert isinstance(result.exception, kp.KernportError | SystemExit)
    assert message in f"{result.exception}{result.stderr}"


def prompt_of(*arguments, input=None):
    with chats() as spy:
        arguments = [*map(str, arguments), "--max-tokens=0"]
        CliRunner().invoke(generate, arguments, input=input, catch_exceptions=False)
    return spy.call_args.args[1][0]["content"]


def test_a_pipe_a_file_and_the_argument_all_reach_the_model(tiny_gguf, tmp_path):
    (path := tmp_path / "notes.txt").write_text("notes\n")
    assert prompt_of(tiny_gguf, "why?", input="text\n") == "text\n\nwhy?"
    assert prompt_of(tiny_gguf, "why?", "--file=-", input="text\n") == "text\n\nwhy?"
    assert prompt_of(tiny_gguf, "why?", "-f", path, input="text") == "text\n\nnotes\n\nwhy?"
    assert prompt_of(tiny_gguf, "why?", input="") == "why?"


@pytest.mark.parametrize("way", ["closed", "as nohup leaves it", "the file again"])
def test_standard_input_that_adds_nothing(tiny_gguf, tmp_path, monkeypatch, way):
    (path := tmp_path / "notes.txt").write_text("notes")
    with path.open() as again, Path(os.devnull).open("w") as unreadable:
        streams = {"closed": None, "as nohup leaves it": unreadable, "the file again": again}
        monkeypatch.setattr(sys, "stdin", streams[way])
        with chats() as spy:
            generate([str(tiny_gguf), "why?", f"-f{path}", "--max-tokens=0"], standalone_mode=False)
    assert spy.call_args.args[1][0]["content"] == "notes\n\nwhy?"


@pytest.mark.parametrize(("taken", "prompt"), [(0, "one\ntwo\n\nwhy?"), (4, "why?")])
def test_a_file_that_a_loop_reads_is_left_to_it(tiny_gguf, tmp_path, monkeypatch, taken, prompt):
    (path := tmp_path / "lines.txt").write_bytes(b"one\ntwo\n")
    with path.open() as lines, chats() as spy:
        os.read(lines.fileno(), taken)
        monkeypatch.setattr(sys, "stdin", lines)
        generate([str(tiny_gguf), "why?", "--max-tokens=0"], standalone_mode=False)
        assert os.read(lines.fileno(), 9) == (b"two\n" if taken else b"")
    assert spy.call_args.args[1][0]["content"] == prompt


@pytest.mark.parametrize("when", ["during the wait", "too late", "never"])
def test_a_pipe_that_is_silent_at_first(tiny_gguf, monkeypatch, capsys, when):
    monkeypatch.setattr(stdin, "PATIENCE", 0)
    readable, writable = os.pipe()
    with os.fdopen(readable) as pipe, os.fdopen(writable, "w") as writer:
        monkeypatch.setattr(sys, "stdin", pipe)
        # It is asked at once, after it has said that it waits, and after the answer.
        turns, is_ready = iter(["", "during the wait", "too late"]), stdin.is_ready

        def write_in_turn(*seconds):
            if next(turns) == when:
                writer.write("text")
                writer.close()
            return is_ready(*seconds)

        monkeypatch.setattr(stdin, "is_ready", write_in_turn)
        late = pytest.raises(kp.InvalidArgument, match="too late")
        with (
            chats() as spy,
            late if when == "too late" else nullcontext(),
        ):
            generate([str(tiny_gguf), "why?", "--max-tokens=0"], standalone_mode=False)
    heard = when == "during the wait"
    assert spy.call_args.args[1][0]["content"] == ("text\n\nwhy?" if heard else "why?")
    assert ("nothing came on standard input" in capsys.readouterr().err) != heard


@pytest.mark.parametrize("command", [generate, chat])
def test_escapes_in_a_stop_string(tiny_gguf, command):
    typed = [r"\n", r"é\t\r\x41\u4f60", r"\\n", r"\end{document}", "\n"]
    options = [str(tiny_gguf), "--max-tokens=0", *(f"--stop={each}" for each in typed)]
    with chats() as spy:
        CliRunner().invoke(command, options, input="hello", catch_exceptions=False)
    assert spy.call_args.kwargs["stop"] == ("\n", "é\t\rA你", r"\n", r"\end{document}", "\n")


@pytest.mark.parametrize("name", ["Q4_K_M", "q5_k_m", "Q6_K", "q5_0", "Q4_1", "BF16"])
def test_every_command_takes_every_format_and_mix(tiny_gguf, tmp_path, name):
    def output(command, model, *arguments):
        with kp.using("fallback"):
            result = CliRunner().invoke(command, [str(model), *arguments], input="hello " * 20)
        assert result.exit_code == 0, result.exception
        return result.stdout

    output(quantize, tiny_gguf, str(file := tmp_path / "a.gguf"), "--format", name)
    for command, *arguments in [
        (generate, "--max-tokens=4"),
        (chat, "--max-tokens=4"),
        (perplexity, "-", "--context=8"),
    ]:
        converted = output(command, tiny_gguf, "--quantize", name, *arguments)
        assert converted == output(command, file, *arguments)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def test_an_error_is_one_line(tmp_path):
    result = python("-m", "kernport", "generate", tmp_path / "typo.gguf", "hello")
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r".*no file or folder at .*typo\.gguf\n", result.stderr)


@pytest.mark.parametrize(
    "program",
    [
        "kp.backends()",
        "from kernport_llm import Model; next(Model.load(sys.argv[1]).generate_ids([5]))",
    ],
    ids=["any use of kernport", "a GGUF file by ids"],
)
def test_libraries_are_imported_only_when_needed(program, tiny_gguf):
    result = python("-c", f"import sys, kernport as kp; {program}; print(*sys.modules)", tiny_gguf)
    modules = set(result.stdout.split())
    assert "kernport_llm.plugin" in modules
    assert not modules & {"click", "gguf", "huggingface_hub", "jinja2", "safetensors", "tokenizers"}


def test_plain_text_needs_no_template_engine(tiny_gguf):
    program = "from kernport_llm import Model; Model.load(sys.argv[1]).tokenize('a')"
    result = python("-c", f"import sys; {program}; print(*sys.modules)", tiny_gguf)
    loaded = {"jinja2", "prompt_toolkit", "sentencepiece", "tokenizers"} & {*result.stdout.split()}
    assert loaded == {"tokenizers"}
