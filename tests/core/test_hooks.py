"""Installs the docs' examples of each hook, and uses them as the pages say."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.helpers import install, kernport, python

CONFORMS = """
    from kernport.conformance import all_cases, check_case
    backend = kp.routing.find_backend({backend})
    print(*{{check_case(backend, case).status for case in {cases}}})
"""
T2_CONFORMS = CONFORMS.format(
    backend="kp.which('softmax', np.ones(1, 'f'))",
    cases="all_cases() if 't2[' in case.name and 'every form' not in case.name",
)


def blocks(heading, language, page="plugins"):
    text = (Path(__file__).parents[2] / f"docs/{page}.md").read_text("utf-8")
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


def install_format(folder, old="", new=""):
    plugin, kernels = (code.replace(old, new) for code in blocks("A format", "python"))
    (folder / "t2_kernels.py").write_text(kernels)
    return install(folder, "t2", plugin)


def test_a_command(tmp_path):
    install(tmp_path, "bits", *blocks("A command", "python"))
    command, output = blocks("A command", "console")[0].split("\n", 1)
    assert kernport(*command.split()[2:], PYTHONPATH=tmp_path).stdout == output


def test_a_format_runs_on_tuned_kernels_which_follow_its_source(tmp_path):
    (session := tmp_path / "session.txt").write_text(*blocks("A format", "pycon"))
    code = f"import doctest; print(*doctest.testfile({str(session)!r}, False, globs=globals()))"
    assert python(code, PYTHONPATH=install_format(tmp_path)).stdout == "0 4\n"
    assert python(T2_CONFORMS, PYTHONPATH=tmp_path).stdout == "passed\n"
    (edited := tmp_path / "edited").mkdir()
    install_format(edited, "in (0, 2, 4, 6)", "in (2, 0, 4, 6)")
    assert python(T2_CONFORMS, PYTHONPATH=edited).stdout == "failed\n"


def test_kernels_that_misjudge_the_block_are_left_out(tmp_path):
    code = "print(kp.which('linear', np.ones(32, 'f'), kp.quantize(np.ones((1, 32)), 't2')))"
    done = python(code, PYTHONPATH=install_format(tmp_path, "u8.times(8)", "u8.times(16)"))
    assert done.stdout == "fallback\n"
    assert "(32, 10), not (32, 18)" in done.stderr


def test_a_misspelt_format_suggests_a_plugins(tmp_path):
    done = python("kp.quantize([[0]], 't22')", check=False, PYTHONPATH=install_format(tmp_path))
    assert "did you mean 't2'" in done.stderr


def test_a_format_with_a_number_is_read_from_gguf(tmp_path):
    writer = gguf.GGUFWriter(file := tmp_path / "model.gguf", "llama")
    writer.add_tensor_info("w", (2, 32), np.dtype(np.float32), 20, raw_dtype=1000)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.write_tensor_data(np.ones(20, np.uint8))
    writer.close()
    install_format(tmp_path, "ggml_type=None", "ggml_type=1000")
    code = f"""
        import pathlib, kernport_llm.files.gguf as files
        print(files.read_gguf(pathlib.Path({str(file)!r})).tensors["w"].format)
    """
    assert python(code, PYTHONPATH=tmp_path).stdout == "t2\n"


def test_a_model_family(tmp_path):
    install(tmp_path, "granite", *blocks("Adding a family", "python", "families"))
    code = """
        from kernport_llm.families import find_family
        print(find_family("granite", lambda family: family.model_types).name)
    """
    assert python(code, PYTHONPATH=tmp_path).stdout == "granite\n"


@pytest.mark.parametrize("step", [61, pytest.param(5, marks=pytest.mark.slow)])
def test_an_instruction_set(tmp_path, step):
    install(tmp_path, "old", *blocks("An instruction set", "python"))
    code = CONFORMS.format(backend="'old'", cases=f"[*all_cases()][::{step}]")
    done = python(code, check=False, PYTHONPATH=tmp_path)
    if "lacks SSE4.1" in done.stderr:
        pytest.skip("the example is for another processor")
    assert "passed" in done.stdout, done.stderr
    assert "failed" not in done.stdout
