"""An `Expression` as a list of steps that a kernel computes in one type, with truth as 1 and 0."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from kernport import Expression
from kernport.dtypes import FLOAT32, DType, is_float, promote, widened

_COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
_EXACT = "add subtract multiply minimum maximum negative absolute where"
_ROUNDED = """constant divide power reciprocal rint floor sqrt exp log sin cos tanh erf sigmoid
    softplus silu gelu gelu_tanh"""

FOR_INTEGERS = _COMPARISONS.union(_EXACT.split())
FOR_FLOATS = FOR_INTEGERS.union(_ROUNDED.split())
MOST_STEPS = 256

#: A name and three operands: the numbers of earlier values, which begin with the inputs.
Step = tuple[str, int, int, int]


@dataclass(frozen=True)
class Formula:
    """A kernel takes it as one constant, and Triton's cache knows it by its repr."""

    steps: tuple[Step, ...]
    #: What the steps named "constant" count through. A kernel takes these at run time.
    constants: tuple[float, ...] = field(repr=False, compare=False)
    working: DType = field(repr=False)
    #: Why the steps would not compute what NumPy does, or None.
    lack: str | None = field(repr=False)


@lru_cache(1024)
def formula(expression: Expression, result: DType, *inputs: DType) -> Formula:
    steps: list[Step] = []
    is_truth = [dtype.kind == "b" for dtype in inputs]

    def step(name: str, *operands: Any) -> int:
        of_truths = name != "constant" and all(is_truth[x] for x in operands[name == "where" :])
        first, second, third = (*operands, 0, 0)[:3]
        steps.append(("maximum" if of_truths and name == "add" else name, first, second, third))
        is_truth.append(of_truths or name in _COMPARISONS)
        return len(is_truth) - 1

    template, constants = expression.parametrized()
    values = [*range(expression.arity), *(step("constant", at) for at in range(len(constants)))]
    last = template.evaluate(values, int, step)
    names = {name for name, *_ in steps}
    steps.append(("same", last, 0, 0))

    numbers = {dtype for dtype in (result, *inputs) if dtype.kind != "b"}
    working = widened(promote(*numbers)) if numbers else np.dtype(np.uint8)
    lack = None
    if working != FLOAT32 and (is_float(working) or len(numbers) > 1):
        lack = "it computes in float32, or in one type of integers"
    elif missing := names - (FOR_FLOATS if working == FLOAT32 else FOR_INTEGERS):
        lack = f"it has no {', '.join(sorted(missing))} in {working}"
    elif len(steps) > MOST_STEPS:
        lack = f"it fuses at most {MOST_STEPS} steps"
    return Formula(tuple(steps), constants, working, lack)
