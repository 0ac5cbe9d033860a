"""Runs one case on one backend: directly, then as a replay on fresh inputs."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

import kernport as kp
from kernport.backend import FALLBACK
from kernport.conformance import reference
from kernport.conformance.cases import CASES, FULL_PRECISION, Case
from kernport.conformance.guards import Guarded
from kernport.conformance.inputs import Input, floats, given, weights
from kernport.dispatch import intercepting, run
from kernport.dtypes import as_dtype, is_float
from kernport.formats import added_formats
from kernport.program import Program

#: Functions whose arguments or results are not plain arrays, as ones whose are.
_ADAPTED: dict[str, Callable[..., Any]] = {
    "concat": lambda *arrays, axis: kp.concat(arrays, axis),
    "top_k": lambda *arguments, **options: kp.top_k(*arguments, **options)[1],
    "shared_linear": lambda *arguments: kp.concat(kp.shared_linear(*arguments), -1),
}


class Outcome(NamedTuple):
    status: Literal["passed", "failed", "skipped"]
    detail: str


class _Mismatch(Exception):
    pass


def all_cases() -> Iterator[Case]:
    """The table of cases, and a few more for each format that a plugin adds."""
    yield from CASES
    for format in added_formats().values():
        w = weights(37, columns := 40 * format.block, format.name)
        yield from (Case("linear", floats(rows, columns), w) for rows in (1, 3, 19))
        yield Case("gather_rows", w, given([4, 0], "int32"), tolerance=FULL_PRECISION)


def check_case(backend: kp.Backend, case: Case) -> Outcome:
    """A case is skipped if the backend lacks or declines it, or if its dtype is not installed."""
    try:
        for name in case.dtypes:
            as_dtype(name)
    except kp.Unsupported as lack:
        return Outcome("skipped", str(lack))
    try:
        with kp.using(backend):
            return _Trial(backend, case).run()
    except _Mismatch as mismatch:
        return Outcome("failed", str(mismatch))
    except Exception as error:
        return Outcome("failed", f"{type(error).__name__}: {error}")


def example_calls(case: Case) -> list[kp.Call]:
    """The calls that a case makes, on host arrays."""
    return _Trial(FALLBACK, case).plan()


class _Trial:
    def __init__(self, backend: kp.Backend, case: Case) -> None:
        self.backend, self.case = backend, case
        self.function = _ADAPTED.get(case.function) or getattr(kp, case.function)
        self.rng = np.random.default_rng(zlib.crc32(case.name.encode()))
        self.guarded: dict[int | str, Guarded] = {}
        self.arguments, self.exact = dict(case.arguments), dict(case.arguments)
        for key, source in case.arguments.items():
            if isinstance(source, Input) and source.format:
                self.arguments[key] = source.draw_weights(self.rng)
                self.exact[key] = kp.dequantize(self.arguments[key]).astype(np.float64)
            elif isinstance(source, Input):
                self._place(key, source.shape, as_dtype(source.dtype), source.layout)

    def plan(self) -> list[kp.Call]:
        """The function's calls, with each result that it would allocate set among guards."""
        calls: list[kp.Call] = []

        def note(call: kp.Call) -> kp.Array:
            if call.out is None:
                guarded = Guarded(self.backend.device, call.shape, call.dtype, "dense")
                self.guarded[f"out {len(calls)}"], call = guarded, call._replace(out=guarded.array)
            calls.append(call)
            return call.out

        self._draw()
        with intercepting(note):
            self.result = _apply(self.function, self.arguments)
        return calls

    def run(self) -> Outcome:
        calls = self.plan()
        for call in calls:
            if not self.backend.implements(call.operation):
                return Outcome("skipped", f"it has no {call.operation}")
            if reason := self.backend.declines(call):
                return Outcome("skipped", reason)

        for call in calls:
            run(self.backend, call.operation, call.arguments, call.out)
        error = self._verify("called directly", self.result)

        program = Program(calls)
        self._draw()
        program.run()
        error = max(error, self._verify("replayed on new inputs", self.result))

        for _ in range(3):  # The third time takes the shortcut, if the backend offers one.
            result = _apply(self.function, self.arguments)
        error = max(error, self._verify("called repeatedly", result))

        for key, value in self.case.hostile.items():
            self._check_refusal(program, key, value)
        return Outcome("passed", f"NMSE {error:.1e}")

    def _place(self, key: int | str, shape: tuple[int, ...], dtype: Any, layout: str) -> None:
        self.guarded[key] = Guarded(self.backend.device, shape, dtype, layout)
        self.arguments[key] = self.guarded[key].array

    def _draw(self) -> None:
        for key, guarded in self.guarded.items():
            if source := self.case.arguments.get(key):
                guarded.fill(values := source.draw(self.rng))
                self.exact[key] = values.astype(np.float64) if is_float(values.dtype) else values
            else:
                guarded.fill(np.array(-1).astype(guarded.array.dtype))

    def _verify(self, how: str, result: kp.Array) -> float:
        self._check_guards(how)
        exact = dict(self.exact)
        if self.case.function != "scatter_rows":
            exact.pop("out", None)
        out = np.asarray(result)
        with np.errstate(all="ignore"):
            wanted = np.asarray(_apply(getattr(reference, self.case.function), exact), float)
            wanted = np.broadcast_to(wanted, out.shape) if self.case.function == "copy" else wanted
            in_range = np.isfinite(wanted.astype(out.dtype).astype(np.float64))
        if wanted.shape != out.shape:
            raise _Mismatch(f"{how}, it gave shape {out.shape}, not {wanted.shape}")
        found = out.astype(np.float64)
        beyond = np.where(np.isnan(wanted), np.nan, np.copysign(np.inf, wanted))
        if not np.array_equal(found[~in_range], beyond[~in_range], equal_nan=True):
            raise _Mismatch(f"{how}, it lost a NaN or an infinity")
        energy = max(np.square(wanted[in_range], dtype=np.float64).sum(), np.finfo(float).tiny)
        with np.errstate(over="ignore"):
            error = float(np.square(found[in_range] - wanted[in_range]).sum() / energy)
        if not error <= self.case.tolerance:
            raise _Mismatch(f"{how}, NMSE is {error:.1e}, past {self.case.tolerance:.0e}")
        return error

    def _check_refusal(self, program: Program, key: int | str, value: int) -> None:
        self._draw()
        self.guarded[key].fill(value)
        try:
            program.run()
            self.backend.device.synchronize()
        except kp.OutOfRange:
            self._check_guards(f"given the index {value}")
        else:
            raise _Mismatch(f"it took the index {value} without raising OutOfRange")

    def _check_guards(self, how: str) -> None:
        self.backend.device.synchronize()
        for key, guarded in self.guarded.items():
            is_out = str(key).startswith("out")
            if not guarded.untouched(except_elements=is_out):
                damage = "wrote outside out" if is_out else f"changed its argument {key}"
                raise _Mismatch(f"{how}, it {damage}")


def _apply(function: Callable[..., Any], arguments: dict[int | str, Any], *first: Any) -> Any:
    positional = [value for key, value in arguments.items() if isinstance(key, int)]
    named = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return function(*first, *positional, **named)
