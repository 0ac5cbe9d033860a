"""Triton's real compiler, on the variants that calls of real sizes launch on each kind of card."""

import ast
import re
from pathlib import Path

import pytest

import kernport as kp
import kernport_gpu
from kernport.settings import settings
from kernport_gpu import compiler

from .workloads import WORKLOADS, launched_by

#: What the assembly has if the matrix unit is used, and if memory is read 16 bytes at a time.
INSTRUCTIONS = {
    "sm_80": (r"mma\.sync", r"ld\.global\S*\.v(4\.b32|2\.b64)|cp\.async\.cg"),
    "sm_90": (r"wgmma\.mma_async|mma\.sync", r"ld\.global\S*\.v(4\.b32|2\.b64)|cp\.async\.cg"),
    "gfx942": ("v_mfma", "(global|buffer)_load_dwordx4"),
    "gfx1100": ("v_wmma", "(global|buffer)_load_b128"),
}
KERNELS = Path(kernport_gpu.__file__).parent / "kernels"


def compiled(workload, card):
    """Each kernel's name and assembly, as `build` makes it to fit the card's shared memory."""
    driver, variants = launched_by(WORKLOADS[workload], card)
    for variant in variants:
        with driver.vendor.compiling(driver.target, driver.version):
            result = compiler.fitted(variant, driver.target, driver.shared_bytes)
        assert result.kernel.startswith(b"\x7fELF")
        assert not getattr(result.metadata, "global_scratch_size", 0)
        yield variant, result.asm.get("ptx") or result.asm["amdgcn"]


@pytest.mark.slow
@pytest.mark.parametrize("card", INSTRUCTIONS)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_kernels_compile_to_matrix_instructions_and_vector_loads(workload, card):
    matrix, vector = INSTRUCTIONS[card]
    for variant, assembly in compiled(workload, card):
        name = variant.kernel.__name__
        if name in ("matmul_kernel", "attention_kernel") and "float32" not in workload:
            assert re.search(matrix, assembly), name
        if name in ("matvec_kernel", "matmul_kernel", "attention_kernel", "elementwise_kernel"):
            assert re.search(vector, assembly), name
        if card.startswith("sm"):
            types = [each.type for _, each in compiler.leaves(variant.parameters)]
            wanted = [
                32 if each.endswith("32") and each[0] != "*" else 64
                for each in types
                if each != "constexpr"
            ]
            declared = re.findall(r"\.param \.\w(\d+)[^,\n]* \w+_kernel_param_\d+", assembly)
            assert [*map(int, declared)] == [*wanted, 64, 64]


@pytest.mark.slow
def test_the_workloads_reach_every_kernel():
    trees = (ast.parse(path.read_text()) for path in KERNELS.glob("*.py"))
    names = {getattr(node, "name", "") for tree in trees for node in tree.body}
    launched = (launched_by(workload, "sm_90")[1] for workload in WORKLOADS.values())
    reached = {variant.kernel.__name__ for variants in launched for variant in variants}
    assert reached == {name for name in names if name.endswith("_kernel")}


@pytest.fixture
def small_kernel():
    driver, (variant,) = launched_by(lambda new: kp.copy(new(4)), "sm_90")
    return driver, variant


@pytest.mark.slow
def test_a_cuda_12_driver_gets_a_cuda_12_binary(small_kernel):
    driver, variant = small_kernel
    with driver.vendor.compiling(driver.target, 12_040):
        assembly = compiler.compile_variant(variant, driver.target).asm
    assert re.search(r"\.version 8\.", assembly["ptx"])
    assert assembly["cubin"][8] == 7  # The ELF header's ABI version, which CUDA 13 raised to 8.


@pytest.mark.slow
def test_denormal_numbers_are_not_taken_for_zero():
    driver, (variant,) = launched_by(lambda new: kp.log(new(4)), "sm_90")
    assert ".ftz" not in compiler.compile_variant(variant, driver.target).asm["ptx"]


@pytest.mark.slow
def test_the_cache_is_disposable(small_kernel, tmp_path, monkeypatch):
    driver, variant = small_kernel
    monkeypatch.setattr(settings(), "cache", tmp_path)
    image = compiler.build(variant, driver.target, driver.shared_bytes).image
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    for damaged in [path for path in files if path.suffix == ".cubin"], files:
        assert damaged
        for path in damaged:
            path.write_bytes(path.read_bytes()[:30])
        assert compiler.build(variant, driver.target, driver.shared_bytes).image == image
    monkeypatch.setattr(settings(), "cache", files[0])  # No folder can be made there.
    assert compiler.build(variant, driver.target, driver.shared_bytes).image == image


def test_no_kernel_names_a_vendor():
    names = re.compile(r"\b(cuda|nvidia|ptx|hip|amd|rocm|musa|inline_asm\w*)\b", re.IGNORECASE)
    assert [path.name for path in KERNELS.glob("*.py") if names.search(path.read_text())] == []
