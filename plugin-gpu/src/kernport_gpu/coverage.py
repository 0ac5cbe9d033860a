"""Which calls the kernels can take. The others go by way of the host."""

import math

import kernport as kp
from kernport.dtypes import FLOAT32, widened
from kernport_gpu.steps import formula

FORMATS = "f32", "f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "q6_k"

MOST_ELEMENTS = 2**31 - 2**20  # Kernels count in 32 bits, and a little past the end.
MOST_STACKED = 8 * MOST_ELEMENTS  # A call's matrices become one, counted in words of eight weights.
WIDEST_HEAD = 256
MOST_SCATTERED = 16384  # Each row looks through the later ones for a repeat.
MOST_RANKED = 4096  # And each value is compared with every other.

_MOVES = "copy", "concat", "gather_rows", "scatter_rows", "gather_along"
#: The arguments, by position, that are indices or masks and not values.
_NOT_VALUES = {"attention": (4, 6), "expert_linear": (1,)}


def lack(call: kp.Call) -> str | None:
    name, arguments = call.operation, call.arguments
    sizes = [math.prod(each.shape) for each in (*call.operands, call)]
    if 0 in sizes or max(sizes) > MOST_ELEMENTS:
        return "an array is empty, or has 2**31 elements"
    weights = [each for each in call.operands if isinstance(each, kp.Weights)]
    if sum(math.prod(each.shape) for each in weights) > MOST_STACKED:
        return "its matrices have 2**34 weights between them"
    if formats := {each.format for each in weights}.difference(FORMATS):
        return f"it has no kernel for {', '.join(sorted(formats))}"
    arrays = [each for each in call.operands if not isinstance(each, kp.Weights)]
    if max(each.dtype.itemsize for each in (*arrays, call)) > 8:
        return "it has no extended precision"
    if name == "scatter_rows" and arguments[1].shape[-1] > MOST_SCATTERED:
        return f"it scatters at most {MOST_SCATTERED} rows"
    if name == "top_k" and arguments[0].shape[arguments[2]] > MOST_RANKED:
        return f"it ranks at most {MOST_RANKED} values"
    if name == "attention" and max(arguments[0].shape[3], call.shape[3]) > WIDEST_HEAD:
        return f"its heads are at most {WIDEST_HEAD} wide"
    if name in _MOVES:
        return None
    if name == "elementwise":
        return formula(arguments[0], call.dtype, *(each.dtype for each in arrays)).lack
    for at, each in enumerate(arguments):
        is_value = hasattr(each, "dtype") and at not in _NOT_VALUES.get(name, ())
        if is_value and widened(each.dtype) != FLOAT32:
            return "it takes float32, float16 and bfloat16 only"
        if isinstance(each, kp.Expression) and (reason := formula(each, FLOAT32, FLOAT32).lack):
            return reason
    return None
