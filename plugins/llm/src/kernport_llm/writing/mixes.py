"""Which format each tensor gets in a quantized file.

A name such as Q4_K_M promises a size and a quality, so these are the mixes that it usually means.
"""

import re
from typing import NamedTuple

import kernport as kp

# Small, and every token depends on them: the router of experts, and learned positions.
_KEPT = re.compile(r".*(_norm|ffn_gate_inp|position_embd)\.weight")
_SENSITIVE = re.compile(r"blk\.(?P<layer>\d{1,9})\.(attn_v|attn_qkv|ffn_down\w*)\.weight")
# For rows that do not split into a format's blocks, the next that is at least as exact.
_SHORTER_BLOCKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


class Mix(NamedTuple):
    file_type: int  # GGUF's general.file_type
    usual: str
    sensitive: str  # for the values and the feed-forward output, in half of the layers
    logits: str

    def format_for(self, name: str, shape: tuple[int, ...], layers: int, tied: bool) -> str | None:
        """None for a tensor that is not to be quantized."""
        if len(shape) < 2 or not name.endswith(".weight") or _KEPT.fullmatch(name):
            return None
        format = self.usual
        if name == ("token_embd.weight" if tied else "output.weight"):
            format = self.logits
        elif (found := _SENSITIVE.fullmatch(name)) and _favoured(int(found["layer"]), layers):
            format = self.sensitive
        while shape[-1] % kp.FORMATS[format].block:
            format = _SHORTER_BLOCKS.get(format, "f16")
        return format


MIXES = {
    "q4_0": Mix(2, "q4_0", "q4_0", "q6_k"),
    "q4_k_m": Mix(15, "q4_k", "q6_k", "q6_k"),
    "q5_k_m": Mix(17, "q5_k", "q6_k", "q6_k"),
    "q6_k": Mix(18, "q6_k", "q6_k", "q6_k"),
    "q8_0": Mix(7, "q8_0", "q8_0", "q8_0"),
    "f16": Mix(1, "f16", "f16", "f16"),
}


def _favoured(layer: int, layers: int) -> bool:
    """The first and last eighth of the layers, and every third one between."""
    middle = range(layers // 8, layers * 7 // 8)
    return layer not in middle or layer in middle[2::3]
