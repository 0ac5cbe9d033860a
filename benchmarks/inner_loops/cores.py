"""The modelled cores: for each, our tier and the loops that llama.cpp would run there."""

from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.inner_loops.loops import Multiply
from kernport_arm.tiers import TIERS as ARM
from kernport_jit import Isa
from kernport_jit.kernels.formats import FORMATS
from kernport_jit.kernels.prepared import packing_for
from kernport_rvv.tiers import TIERS as RVV


class Peer(NamedTuple):
    """A function of llama.cpp, in a file under ggml/src/ggml-cpu."""

    file: str
    function: str
    multiply: Multiply


class Product(NamedTuple):
    #: Products in a cycle if the core did nothing but its fastest multiply of this kind.
    peak: int
    multiply: Multiply
    peer: Peer


@dataclass(frozen=True)
class Core:
    name: str
    triple: str
    tier: Isa
    products: dict[str, Product]


SDOT, SMMLA = Multiply(r"sdot\s+v", 16), Multiply(r"smmla\s+v", 32)
FMLA = Multiply(r"fmla\s+v\d+\.4s", 4)
TINYBLAS = Peer("llamafile/sgemm.cpp", r"tinyBLASILi4E.*fffE.*ILi4ELi6E", FMLA)


def _neoverse(name: str, tier: str, pipes: int, multiply: Multiply, layout: str) -> Core:
    products = {
        format: Product(
            pipes * multiply.products,
            multiply,
            Peer("arch/arm/repack.cpp", f"^ggml_gemm_{format}_{layout}_q8_0:", multiply),
        )
        for format in ("q4_0", "q8_0")
    }
    products["f32"] = Product(pipes * FMLA.products, FMLA, TINYBLAS)
    return Core(name, "aarch64-linux-gnu", ARM[tier], products)


def _sifive_p670() -> Core:
    """At VLEN 128 llama.cpp repacks nothing, and multiplies one row by one row."""
    tier, widening, fused = RVV[128, False], r"vw(macc|mul)", r"vfm(acc|add)"
    quants = "arch/riscv/quants.c"
    peers = {
        "q4_0": Peer(quants, "^ggml_vec_dot_q4_0_q8_0:", Multiply(widening, 16)),
        "q8_0": Peer(quants, "^ggml_vec_dot_q8_0_q8_0:", Multiply(widening, 32)),
        "f32": Peer(TINYBLAS.file, r"tinyBLAS_RVV.*float32m4.*fffE", Multiply(fused, 16)),
    }
    products = {
        format: Product(
            8 if format == "f32" else 32,  # Two pipes, each of 128 bits of float32 or of bytes.
            Multiply(peer.multiply.pattern, packing_for(tier, FORMATS[format]).lanes),
            peer,
        )
        for format, peer in peers.items()
    }
    return Core("sifive-p670", "riscv64-linux-gnu", tier, products)


CORES = [
    _neoverse("neoverse-n1", "dotprod", pipes=2, multiply=SDOT, layout="4x4"),
    _neoverse("neoverse-v2", "i8mm", pipes=4, multiply=SMMLA, layout="4x8"),
    _sifive_p670(),
]
