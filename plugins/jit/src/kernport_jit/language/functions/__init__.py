"""Functions of each lane of a float32 vector, within 4 ULP over the whole range.

None relies on `fma` rounding once. Infinities, NaN and signed zero are as NumPy has them.
"""

from kernport_jit.language.functions.activations import gelu, gelu_tanh, sigmoid, silu, softplus
from kernport_jit.language.functions.powers import log, power
from kernport_jit.language.functions.saturating import erf, tanh
from kernport_jit.language.functions.trigonometric import cos, sin
from kernport_jit.language.maths import exp

__all__ = [
    "cos",
    "erf",
    "exp",
    "gelu",
    "gelu_tanh",
    "log",
    "power",
    "sigmoid",
    "silu",
    "sin",
    "softplus",
    "tanh",
]
