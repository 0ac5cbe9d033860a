"""Which format each tensor gets when a model is quantized, as it loads or into a file.

A name such as Q4_K_M promises a size and a quality, so these are the mixes that it usually means.
"""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import kernport as kp
from kernport import k_quants
from kernport.errors import unknown

# Small, and every token depends on them: the router of experts, and learned positions.
_KEPT = re.compile(r".*(_norm|ffn_gate_inp|position_embd)\.weight")
_SENSITIVE = re.compile(
    r"blk\.(?P<layer>\d{1,9})\.(experts\.\d+\.)?(attn_v|attn_qkv|ffn_down\w*)\.weight"
)
# For rows that do not split into a format's blocks, the next that is at least as exact.
_SHORTER_BLOCKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


class Mix(NamedTuple):
    name: str
    usual: str
    sensitive: str  # for the values and the feed-forward output, in half of the layers
    logits: str

    def format_for(self, name: str, columns: int, layers: int, tied: bool) -> str:
        """For the matrix of this GGUF name."""
        format = self.usual
        if name == ("token_embd.weight" if tied else "output.weight"):
            format = self.logits
        elif (found := _SENSITIVE.fullmatch(name)) and _favoured(int(found["layer"]), layers):
            format = self.sensitive
        while columns % kp.FORMATS[format].block:
            format = _SHORTER_BLOCKS.get(format, "f16")
        return format

    def encode(self, values: NDArray[np.float32], format: str) -> NDArray[np.uint8]:
        if format == "q5_0" != self.usual:  # It stands in for Q4_K, so rounding will not do.
            return k_quants.encode(values, format)
        return kp.quantize(values, format).data


_MIXED = {
    mix.name: mix
    for mix in (Mix("q4_k_m", "q4_k", "q6_k", "q6_k"), Mix("q5_k_m", "q5_k", "q6_k", "q6_k"))
}
# In a file, the name Q4_0 stands for a mix too.
_IN_FILES = _MIXED | {"q4_0": Mix("q4_0", "q4_0", "q4_0", "q6_k")}


def find_mix(name: str, for_file: bool = False) -> Mix:
    """A mix by its name, or that of one format for every matrix, in either case."""
    key, mixes = str(name).lower(), _IN_FILES if for_file else _MIXED
    if key in mixes:
        return mixes[key]
    if key not in kp.FORMATS:
        raise kp.InvalidArgument(unknown("format", name, [*_MIXED, *kp.FORMATS]))
    # This refuses a format that can only be read.
    kp.quantize(np.zeros((1, kp.FORMATS[key].block), np.float32), key)
    return Mix(key, key, key, key)


def is_quantized(name: str, shape: tuple[int, ...]) -> bool:
    """Whether the tensor of this GGUF name is a matrix to which mixes apply."""
    return len(shape) > 1 and name.endswith(".weight") and not _KEPT.fullmatch(name)


def _favoured(layer: int, layers: int) -> bool:
    """The first and last eighth of the layers, and every third one between."""
    middle = range(layers // 8, layers * 7 // 8)
    return layer not in middle or layer in middle[2::3]
