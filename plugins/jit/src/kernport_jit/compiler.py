"""LLVM: compiles a body to object code for any instruction set, and links it into this process.

All of llvmlite runs uninterrupted. An exception just after one of its native calls leaves its lock
held for good, or has it free a module that LLVM has freed already.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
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
    return _linker()(name, code)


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
    # MCJIT cannot make the table through which position-independent code calls a library.
    for_mcjit = "windows" in triple and triple.endswith("-elf")
    reloc, model = ("static", "jitdefault") if for_mcjit else ("pic", "default")
    return llvm.Target.from_triple(triple).create_target_machine(
        isa.cpu, ",".join(isa.features), opt=3, reloc=reloc, codemodel=model, abiname=isa.abi
    )


@cache
def _linker() -> Callable[[str, bytes], int]:
    """One that keeps an object in one piece: code cannot reach constants that land 2 GiB away.

    With a warm cache only this runs, and the other targets' pages are never read.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if sys.platform != "win32":
        return partial(_link_by_jitlink, llvm.create_lljit_compiler(use_jit_link=True))
    # Windows has no JITLink. The older linker needs llvmlite's memory manager, and that MCJIT.
    machine = llvm.Target.from_triple(host_triple()).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
    return partial(_link_by_mcjit, engine)


def _link_by_jitlink(jit: Any, name: str, code: bytes) -> int:
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    tracker = library.export_symbol(name).link(jit, f"kernel{next(_library_numbers)}")
    tracker.detach()
    return int(tracker[name])


def _link_by_mcjit(engine: Any, name: str, code: bytes) -> int:
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    return int(engine.get_function_address(name))
