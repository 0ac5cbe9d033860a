"""LLVM: compiles a body to object code for any instruction set, and links it into this process.

All of llvmlite runs uninterrupted. An exception just after one of its native calls leaves its lock
held for good, or has it free a module that LLVM has freed already.
"""

import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, Any

from kernport.interrupts import uninterrupted
from kernport.once import once
from kernport_jit.isa import Isa

with uninterrupted():
    from llvmlite import binding as llvm

if TYPE_CHECKING:
    from kernport_jit.lowering import Body

VERSION = llvm.llvm_version_info

_library_numbers = count()


@once
def host_triple() -> str:
    return str(llvm.get_process_triple())


@once
def host_cpu() -> str:
    return str(llvm.get_host_cpu_name())


@once
def host_features() -> dict[str, bool]:
    """What LLVM finds that both the processor and the operating system support."""
    try:
        return dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot ask on this platform, and so assumes the baseline.
        return {}


def linkable(isa: Isa) -> Isa:
    """The instruction set, with an object format that `link` can take.

    On Windows it misreads COFF's negative addends. Code in ELF still keeps Windows' conventions.
    """
    is_coff = not isa.triple and "windows" in host_triple()
    return replace(isa, triple=f"{host_triple()}-elf") if is_coff else isa


@uninterrupted()
def object_code(bodies: "Mapping[str, Body]", isa: Isa) -> bytes:
    """One object file, with a function under each name."""
    machine = _machine(isa)
    module = llvm.parse_assembly("")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for name, body in bodies.items():
        module.link_in(_optimized(name, body, isa))
    return bytes(machine.emit_object(module))


@uninterrupted()
def assembly(name: str, body: "Body", isa: Isa) -> str:
    return str(_machine(isa).emit_assembly(_optimized(name, body, isa)))


@uninterrupted()
def link(name: str, code: bytes) -> int:
    """The address of a function in object code. It is never freed: a worker may be inside it."""
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    tracker = library.export_symbol(name).link(_linker(), f"kernel{next(_library_numbers)}")
    tracker.detach()
    return int(tracker[name])


def _optimized(name: str, body: "Body", isa: Isa) -> Any:
    from kernport_jit.lowering import lower

    machine = _machine(isa)
    source = lower(name, body, isa)
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    module = llvm.parse_assembly(str(source))
    module.verify()
    # Kernels come unrolled and in the order meant, so the full pipeline would cost and not pay.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@cache
def _machine(isa: Isa) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = isa.triple or host_triple()
    # The linker on Windows may put code and its constants any distance apart.
    is_scattered = "windows" in triple and triple.endswith("-elf")
    reloc, model = ("static", "large") if is_scattered else ("pic", "default")
    return llvm.Target.from_triple(triple).create_target_machine(
        isa.cpu, ",".join(isa.features), opt=3, reloc=reloc, codemodel=model, abiname=isa.abi
    )


@cache
def _linker() -> Any:
    """With a warm cache only this runs, and the other targets' pages are never read."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps an object in one piece. The older linker maps each section on its own, and
    # aborts the process if two land over 2 GiB apart. Windows has only the older one.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
