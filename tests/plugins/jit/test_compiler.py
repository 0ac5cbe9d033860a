import json
import os
import random
import sys
from dataclasses import replace
from tempfile import TemporaryDirectory

import pytest

import kernport as kp
from kernport_arm.tiers import I8MM
from kernport_jit import compiler
from kernport_jit.runtime.relocation import relocate_and_run
from kernport_x86.tiers import AVX2
from tests.helpers import python, run
from tests.plugins.jit import interrupted


def first_call(*arguments):
    with TemporaryDirectory() as cache:
        command = sys.executable, "-P", interrupted.__file__, *arguments
        return run(*command, KERNPORT_CACHE=cache, KERNPORT_THREADS=2)


@pytest.mark.parametrize("cases", [4, pytest.param(48, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_step_of_a_first_call_arrives_and_does_no_harm(search, cases):
    steps = json.loads(first_call().stdout)

    def check(seed):
        place = interrupted.PLACES[seed % len(steps)]
        assert first_call(place, random.Random(seed).randrange(steps[place])).stderr == ""

    search(check, cases)


def test_ctrl_c_just_after_llvm_has_consumed_a_module(tmp_path):
    code = """
        import signal
        from llvmlite.binding import ffi

        link = ffi.lib.LLVMPY_LinkModules._cfn
        ffi.lib.LLVMPY_LinkModules._cfn = lambda *all: link(*all) or signal.raise_signal(2)
        try:
            kp.neg(np.ones(1, "f"))
        except KeyboardInterrupt:
            ffi.lib.LLVMPY_LinkModules._cfn = link
            print(kp.neg(np.ones(1, "f")))
    """
    assert python(code, KERNPORT_CACHE=tmp_path).stdout == "[-1.]\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_child_forked_while_another_thread_compiles_can_compile_and_be_interrupted(tmp_path):
    code = """
        import os, signal, threading
        from llvmlite.binding import TargetMachine

        x = kp.neg(np.ones(1, "f"))
        emit, emitting = TargetMachine.emit_object, threading.Event()
        TargetMachine.emit_object = lambda *both: emitting.set() or emit(*both)

        def fork():
            emitting.wait()
            if not (child := os.fork()):
                try:
                    signal.alarm(120)
                    right = kp.abs(x) == 1
                    signal.raise_signal(signal.SIGINT)
                except KeyboardInterrupt:
                    os._exit(0 if right else 1)
                os._exit(2)
            print(os.waitpid(child, 0)[1])

        threading.Thread(target=fork).start()
        kp.tanh(x)
    """
    assert python(code, KERNPORT_CACHE=tmp_path).stdout == "0\n"


@pytest.mark.parametrize(("isa", "architecture"), [(AVX2, "x86_64"), (I8MM, "aarch64")])
def test_windows_links_elf_that_probes_a_large_frame_and_exports_coff(
    isa, architecture, monkeypatch
):
    monkeypatch.setattr(compiler, "host_triple", lambda: f"{architecture}-pc-windows-msvc")
    bodies = {"function": relocate_and_run.body(())}
    linked = compiler.object_code(bodies, compiler.linkable(isa))
    exported = compiler.object_code(bodies, replace(isa, triple=compiler.host_triple()))
    assert linked.startswith(b"\x7fELF")
    assert b"__chkstk" in linked
    assert exported[:2] == {"x86_64": b"\x64\x86", "aarch64": b"\x64\xaa"}[architecture]


def test_the_backend_follows_the_process_and_not_the_hardware_that_emulates_it():
    code = """
        import platform
        platform.machine = lambda: "ARM64" if {!r} == "x86" else "AMD64"
        print(*[each.name for each in kp.backends() if each.priority == 50 and each.available])
    """
    tuned = [each.name for each in kp.backends() if each.priority == 50 and each.available]
    assert python(code.format(*tuned, None)).stdout.split() == tuned


def test_another_version_of_llvmlite_is_declined_with_the_reason():
    code = """
        import llvmlite
        llvmlite.__version__ = "0.45.1"
        (portable,) = (each for each in kp.backends() if each.name == "portable")
        print(kp.which("softmax", np.ones(3, "f")), portable.reason)
    """
    assert python(code).stdout.startswith("fallback it needs llvmlite 0.50, not 0.45.1")
