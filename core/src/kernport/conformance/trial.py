"""One case on one backend: its arrays among guards, its calls, and the check of their results."""

import zlib
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

import kernport as kp
from kernport.conformance import reference
from kernport.conformance.case import Case, Key
from kernport.conformance.guards import Guarded, Layout
from kernport.conformance.inputs import Input
from kernport.devices import move
from kernport.dispatch import intercepting, run
from kernport.dtypes import DType, as_dtype, is_float, widened
from kernport.program import Program
from kernport.routing import current_route
from kernport.views import Shape

#: Functions whose arguments or results are not plain arrays, as ones whose are.
_ADAPTED: dict[str, Callable[..., Any]] = {
    "concat": lambda *arrays, axis: kp.concat(arrays, axis),
    "top_k": lambda *arguments, **options: kp.top_k(*arguments, **options)[1],
    "shared_linear": lambda *arguments: kp.concat(kp.shared_linear(*arguments), -1),
}

#: No one value may have more than so many times the error that the tolerance allows on average.
_WORST_TO_MEAN = 1000


class Mismatch(Exception):
    pass


class Subject:
    """A backend, with the weights and the blank arrays that related cases share."""

    def __init__(self, backend: kp.Backend) -> None:
        self.backend = backend
        self.weights, self._blank = cache(self._draw_weights), cache(self._zeros)

    def calls(self, case: Case, **out: kp.Array) -> list[kp.Call]:
        """What the case calls, on dense zeros. That is all that `declines` may look at."""
        arguments = {key: self._stand_in(key, x) for key, x in case.arguments.items()} | out
        return _plan(case, arguments, lambda at, call: self._blank(-at, call.shape, call.dtype))[0]

    def can_update(self, case: Case, key: Key) -> bool:
        """Whether dispatch would let an argument reach the backend as `out` too."""
        x, (call, *others) = self._stand_in(key, case.arguments[key]), self.calls(case)
        if others or "out" in case.arguments or (x.shape, x.dtype) != (call.shape, call.dtype):
            return False
        return len(self.calls(case, out=x)) == 1

    def implements(self, case: Case) -> bool:
        return self.backend.implements(_on_trial(self.calls(case))[0].operation)

    def takes(self, case: Case) -> bool:
        return self.refusal(case) is None

    def refusal(self, case: Case) -> str | None:
        """Why the case cannot run: the backend lacks or declines it, or a dtype is missing."""
        try:
            for name in case.dtypes:
                as_dtype(name)
        except kp.Unsupported as lack:
            return str(lack)
        for call in _on_trial(self.calls(case)):
            if not self.backend.implements(call.operation):
                return f"it has no {call.operation}"
            if (reason := self.backend.declines(call)) is not None:
                return reason or "it declines"
        return None

    def _stand_in(self, key: Key, source: Any) -> Any:
        if not isinstance(source, Input):
            return source
        if source.format:
            return self.weights(key, source)[0]
        return self._blank(key, source.shape, as_dtype(source.dtype))

    def _draw_weights(self, key: Key, source: Input) -> tuple[kp.Weights, kp.Array]:
        weights = source.draw_weights(_seeded(f"{key} {source}"))
        return weights, kp.dequantize(weights).astype(np.float64)

    def _zeros(self, _: Key, shape: Shape, dtype: DType) -> kp.Array:
        return move(np.zeros(shape, dtype), self.backend.device)


class Trial:
    """`layouts` replace those of the case. With `updated`, that argument is `out` as well."""

    def __init__(
        self,
        subject: Subject,
        case: Case,
        layouts: Mapping[Key, Layout] | None = None,
        updated: Key | None = None,
    ) -> None:
        self.backend, self.case, self._updated = subject.backend, case, updated
        self._layouts, self._rng = layouts or {}, _seeded(f"{case} {layouts}")
        self._inputs: dict[Key, Guarded] = {}
        self._outputs: list[Guarded] = []
        self._arguments, self._exact = dict(case.arguments), dict(case.arguments)
        for key, source in case.arguments.items():
            if isinstance(source, Input) and source.format:
                self._arguments[key], self._exact[key] = subject.weights(key, source)
            elif isinstance(source, Input):
                layout = self._layouts.get(key, source.layout)
                self._inputs[key] = self._guarded(source.shape, as_dtype(source.dtype), layout)
                self._arguments[key] = self._inputs[key].array
        if updated is not None:
            self._arguments["out"] = self._arguments[updated]
        self._draw()
        self.calls, self._result = _plan(case, self._arguments, self._allocate)

    def call(self) -> float:
        """This and the next two give the NMSE, or raise `Mismatch`."""
        self._blank(np.nan, -1)
        on_trial = _on_trial(self.calls)[0].operation
        for call in self.calls:
            backend = self.backend if call.operation == on_trial else current_route().choose(call)
            run(backend, call.operation, call.arguments, call.out)
        return self._verify("called directly", self._result)

    def replay(self) -> float:
        program = Program(self.calls)
        self._draw()
        self._blank(-1, 0)
        program.run()
        error = self._verify("replayed on new inputs", self._result)
        for key, value in self.case.hostile.items():
            self._check_refusal(program, key, value)
        return error

    def repeat(self) -> float:
        for _ in range(3):  # The third time takes the shortcut, if the backend offers one.
            result = _apply(_function(self.case), self._arguments)
        return self._verify("called repeatedly", result)

    def _guarded(self, shape: Shape, dtype: DType, layout: Layout) -> Guarded:
        place = len(self._inputs) + len(self._outputs)
        return Guarded(self.backend.device, shape, dtype, layout, place)

    def _allocate(self, _: int, call: kp.Call) -> kp.Array:
        layout = self._layouts.get("out", "dense")
        if layout == "swapped" and call.operation not in self.backend.writes_transposed:
            layout = "shifted"
        self._outputs.append(self._guarded(call.shape, call.dtype, layout))
        return self._outputs[-1].array

    def _draw(self) -> None:
        self._wanted: kp.Array | None = None
        for key, guarded in self._inputs.items():
            values = guarded.fill(self.case.arguments[key].draw(self._rng))
            self._exact[key] = values.astype(np.float64) if is_float(values.dtype) else values

    def _blank(self, real: float, whole: int) -> None:
        """What is in `out` beforehand must not show, nor happen to be right each time."""
        for guarded in self._outputs:
            dtype = guarded.array.dtype
            guarded.fill(np.array(real if is_float(dtype) else whole).astype(dtype))

    def _reference(self) -> kp.Array:
        if self._wanted is None:
            function, exact = self.case.function, dict(self._exact)
            if function != "scatter_rows":
                exact.pop("out", None)
            wanted = np.asarray(_apply(getattr(reference, function), exact), float)
            is_copy = function == "copy"
            self._wanted = np.broadcast_to(wanted, self._result.shape) if is_copy else wanted
        return self._wanted

    @np.errstate(all="ignore")
    def _verify(self, how: str, result: kp.Array) -> float:
        self._check_guards(how)
        out, wanted = np.asarray(result), self._reference()
        if wanted.shape != out.shape:
            raise Mismatch(f"{how}, it gave shape {out.shape}, not {wanted.shape}")
        found, nearest = out.astype(np.float64), wanted.astype(out.dtype).astype(np.float64)
        if not (finite := np.isfinite(nearest)).all():
            if not np.array_equal(found[~finite], nearest[~finite], equal_nan=True):
                raise Mismatch(f"{how}, it lost a NaN or an infinity")
            found, nearest, wanted = found[finite], nearest[finite], wanted[finite]
        errors, energies = np.square(found - wanted), np.square(wanted)
        energy, tolerance = max(energies.sum(), np.finfo(float).tiny), self.case.tolerance
        error = float(errors.sum() / energy)
        if np.array_equal(found, nearest):  # Rounding one number alone can pass the tolerance.
            return error
        if not error <= tolerance:
            raise Mismatch(f"{how}, NMSE is {error:.1e}, past {tolerance:.0e}")
        limits = _WORST_TO_MEAN * tolerance * np.maximum(energies, energy / errors.size)
        if (wrong := errors > limits).any():
            raise Mismatch(f"{how}, it gave {found[wrong][0]:g} for {wanted[wrong][0]:g}")
        return error

    def _check_refusal(self, program: Program, key: Key, value: int) -> None:
        indices = self._exact[key]
        self._inputs[key].fill(value)
        try:
            program.run()
            self.backend.device.synchronize()
        except kp.OutOfRange:
            self._check_guards(f"given the index {value}")
        else:
            raise Mismatch(f"it took the index {value} without raising OutOfRange")
        self._inputs[key].fill(indices)
        if "out" in self._inputs:
            self._draw()

    def _check_guards(self, how: str) -> None:
        self.backend.device.synchronize()
        for key, guarded in [*self._inputs.items(), *(("out", each) for each in self._outputs)]:
            is_out = key in ("out", self._updated)
            if not guarded.untouched(except_elements=is_out):
                damage = "wrote outside out" if is_out else f"changed its argument {key}"
                raise Mismatch(f"{how}, it {damage}")


def _plan(
    case: Case, arguments: dict[Key, Any], allocate: Callable[[int, kp.Call], kp.Array]
) -> tuple[list[kp.Call], kp.Array]:
    """The calls that the function makes, and the array in which they would leave its result."""
    calls: list[kp.Call] = []

    def note(call: kp.Call) -> kp.Array:
        if call.out is None:
            call = call._replace(dtype=widened(call.dtype)) if case.widens else call
            call = call._replace(out=allocate(len(calls) + 1, call))
        calls.append(call)
        return call.out

    with intercepting(note):
        return calls, _apply(_function(case), arguments)


def _on_trial(calls: list[kp.Call]) -> list[kp.Call]:
    """Those of the case's own operation. The others only move its inputs or its result."""
    operation = next((call.operation for call in calls if call.operation != "copy"), "copy")
    return [call for call in calls if call.operation == operation]


def _function(case: Case) -> Callable[..., Any]:
    return _ADAPTED.get(case.function) or getattr(kp, case.function)


def _seeded(text: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(text.encode()))


def _apply(function: Callable[..., Any], arguments: dict[Key, Any]) -> Any:
    positional = [value for key, value in arguments.items() if isinstance(key, int)]
    named = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return function(*positional, **named)
