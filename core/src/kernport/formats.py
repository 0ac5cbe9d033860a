"""The geometry of GGUF's storage formats. `gguf.quants` defines what their bytes mean."""

from typing import NamedTuple

from kernport.errors import InvalidArgument, ShapeError, unknown


class Format(NamedTuple):
    """A row is a sequence of blocks, each holding `block` weights in `block_bytes` bytes."""

    name: str
    ggml_type: int
    block: int
    block_bytes: int

    def row_bytes(self, columns: int) -> int:
        if columns % self.block:
            raise ShapeError(f"{self.name} needs a multiple of {self.block} columns, not {columns}")
        return columns // self.block * self.block_bytes


# Stated here because importing gguf takes longer than loading a small model.
FORMATS = {
    format.name: format
    for format in [
        Format("f32", 0, 1, 4),
        Format("f16", 1, 1, 2),
        Format("bf16", 30, 1, 2),
        Format("q4_0", 2, 32, 18),
        Format("q4_1", 3, 32, 20),
        Format("q5_0", 6, 32, 22),
        Format("q5_1", 7, 32, 24),
        Format("q8_0", 8, 32, 34),
        Format("q2_k", 10, 256, 84),
        Format("q3_k", 11, 256, 110),
        Format("q4_k", 12, 256, 144),
        Format("q5_k", 13, 256, 176),
        Format("q6_k", 14, 256, 210),
        Format("iq1_s", 19, 256, 50),
        Format("iq1_m", 29, 256, 56),
        Format("iq2_xxs", 16, 256, 66),
        Format("iq2_xs", 17, 256, 74),
        Format("iq2_s", 22, 256, 82),
        Format("iq3_xxs", 18, 256, 98),
        Format("iq3_s", 21, 256, 110),
        Format("iq4_nl", 20, 32, 18),
        Format("iq4_xs", 23, 256, 136),
        Format("tq1_0", 34, 256, 54),
        Format("tq2_0", 35, 256, 66),
        Format("mxfp4", 39, 32, 17),
        Format("nvfp4", 40, 64, 36),
    ]
}

# Plain integers have no scale, so no model file stores weights as them.
_KNOWN = FORMATS | {"i8": Format("i8", 24, 1, 1)}


def find_format(name: str) -> Format:
    try:
        return _KNOWN[str(name).lower()]
    except KeyError:
        raise InvalidArgument(unknown("format", name, _KNOWN)) from None


#: The formats that `gguf.quants` can write.
WRITABLE = "f32", "f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "tq1_0", "tq2_0", "mxfp4"
