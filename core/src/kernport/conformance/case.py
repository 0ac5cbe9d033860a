"""One call that a backend must get right, and how nearly."""

from typing import Any, TypeAlias

from kernport.conformance.inputs import Input

#: An argument's position or name.
Key: TypeAlias = int | str

#: The largest normalized mean squared error, by the least precise dtype or format in a case.
TOLERANCES = {"float16": 1e-6, "f16": 1e-6, "bfloat16": 1e-5, "bf16": 1e-5, "f32": 1e-10}
FULL_PRECISION, BLOCK_QUANTIZED = 1e-10, 1e-4

WINOGRAD = 1e-8


class Case:
    """A call of a public function. An `Input` given as `out` fixes its dtype and layout.

    `hostile` maps the position or name of an index argument to values that a replay must refuse.
    If it `widens`, a narrow float result is taken in float32.
    """

    def __init__(
        self,
        function: str,
        *arguments: Any,
        note: str = "",
        tolerance: float | None = None,
        hostile: dict[Key, int] | None = None,
        widens: bool = False,
        **options: Any,
    ) -> None:
        self.function, self.hostile, self.widens = function, hostile or {}, widens
        self.arguments: dict[Key, Any] = dict([*enumerate(arguments), *options.items()])
        listed = [*map(str, arguments), *(f"{key}={value}" for key, value in options.items())]
        self.name = f"{function}({', '.join(listed)}){' into float32' * widens} {note}".rstrip()
        inputs = [x for x in self.arguments.values() if isinstance(x, Input)]
        self.dtypes = {options.get("dtype", "float32"), *(x.dtype for x in inputs)}
        limits = [TOLERANCES.get(dtype, FULL_PRECISION) for dtype in self.dtypes]
        limits += [TOLERANCES.get(x.format, BLOCK_QUANTIZED) for x in inputs if x.format]
        self.tolerance = max(limits) if tolerance is None else tolerance

    def __repr__(self) -> str:
        return self.name
