"""Backends with one fault each, made from the signatures of the interfaces' methods."""

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import NamedTuple

import numpy as np

import kernport as kp
from kernport.backend import FALLBACK
from kernport.calls import ARRAY_TYPES
from kernport.dtypes import is_float
from kernport.views import dense_strides
from tests.core.stand_in import StandIn


@cache
def parameters(operation):
    return inspect.signature(getattr(FALLBACK, operation)).parameters


def named(operation, arguments, out):
    """The arguments by name. Those of a `*name` are `name0`, `name1` and so on."""
    names = [name for name in parameters(operation) if name != "out"]
    if parameters(operation)[names[-1]].kind is inspect.Parameter.VAR_POSITIONAL:
        *names, rest = names
        names += [f"{rest}{at}" for at in range(len(arguments) - len(names))]
    return dict(zip(names, arguments, strict=True)) | {"out": out}


def first_array(arguments):
    return next(x for x in arguments.values() if isinstance(x, ARRAY_TYPES))


def defaults(operation, arguments):
    """What each option would be, had the caller not given it. A window's fields are options."""
    plain = {}
    for name, parameter in parameters(operation).items():
        if name == "axis":
            plain[name] = first_array(arguments).ndim - 1
        elif name == "scale":
            plain[name] = first_array(arguments).shape[-1] ** -0.5
        elif name == "beta":
            plain[name] = int([*arguments.values()][2] is not None)
        elif name == "kind":
            plain[name] = "sum" if operation == "reduce" else "max"
        elif parameter.annotation is kp.Window:
            stride = arguments[name].size if "pool" in operation else (1, 1)
            plain |= {"stride": stride, "dilation": (1, 1), "padding": ((0, 0), (0, 0))}
        elif parameter.default is not parameter.empty and name != "out":
            plain[name] = parameter.default
        elif "None" in str(parameter.annotation):
            plain[name] = None
        elif parameter.annotation is float or name == "groups":
            plain[name] = 1
    return plain


def given(operation, arguments):
    """The names of the options that are not at their defaults."""

    def differs(name, plain):
        value = arguments[name] if name in arguments else getattr(arguments["window"], name)
        return value is not None if plain is None else value != plain

    return {name for name, plain in defaults(operation, arguments).items() if differs(name, plain)}


def features(operation, arguments):
    """What a backend might choose its code by."""
    options = given(operation, arguments)
    return {
        "dtype": first_array(arguments).dtype.name,
        "format": next((x.format for x in arguments.values() if isinstance(x, kp.Weights)), None),
        **{name: name in options for name in defaults(operation, arguments)},
    }


# Each gives the shift of an array's start, and the strides, with which a faulty kernel reads it.


def strides(x, _):
    return 0, dense_strides(x.shape, x.itemsize)


def inner_stride(x, _):
    return 0, (*x.strides[:-1], x.itemsize)[: x.ndim]


def outer_strides(x, _):
    return 0, dense_strides(x.shape, x.strides[-1] if x.ndim else 0)


def offset(x, start):
    return -start, x.strides


def alignment(x, start):
    return -(start % 16) if x.flags.c_contiguous else 0, x.strides


def signs_of_strides(x, _):
    return 0, tuple(map(abs, x.strides))


def strides_of_zero(x, _):
    return 0, tuple(step or dense for step, dense in zip(x.strides, strides(x, _)[1], strict=True))


def misread(x, misjudge):
    """A view that would leave the allocation raises, where a kernel might crash."""
    memory = x
    while isinstance(memory.base, np.ndarray):
        memory = memory.base
    memory = memory.ravel("K").view(np.uint8)
    start = x.ctypes.data - memory.ctypes.data
    shift, steps = misjudge(x, start - -memory.ctypes.data % 16)
    return np.ndarray(x.shape, x.dtype, memory, start + shift, steps)


# A fault makes the call, with `run`, in its own way.


def ignoring_option(name, operation, run, arguments):
    plain = {name: defaults(operation, arguments)[name]}
    if name not in arguments:
        plain = {"window": arguments["window"]._replace(**plain)}
    run(arguments | plain)


def ignoring_layout(misjudge, name, _, run, arguments):
    is_array = isinstance(x := arguments.get(name), np.ndarray)
    run(arguments | {name: misread(x, misjudge)} if is_array else arguments)


def ignoring_dtype(name, _, run, arguments):
    x, assumed = arguments.get(name), first_array(arguments).dtype
    if isinstance(x, np.ndarray) and is_float(x.dtype) and is_float(assumed) and x.dtype != assumed:
        raise TypeError("it would take the bytes for another dtype's")
    run(arguments)


def last(part, out):
    """Its last element, row or column."""
    out = np.atleast_2d(out)
    corner = (-1,) * (out.ndim - 1)
    return out[{"element": (*corner, slice(-1, None)), "row": corner, "column": (..., -1)}[part]]


def spoiling(part, _, run, arguments):
    run(arguments)
    tail = last(part, out := arguments["out"])
    size = np.nan_to_num(out.astype(float), posinf=0, neginf=0).std()
    tail[...] = ~tail if not is_float(out.dtype) else tail + (size + abs(tail.astype(float))) / 2


def not_writing(part, _, run, arguments):
    before = last(part, arguments["out"]).copy()
    run(arguments)
    last(part, arguments["out"])[...] = before


def writing_at(end, _, run, arguments):
    run(arguments)
    out = np.atleast_1d(arguments["out"])
    edge = out[(*(end,) * (out.ndim - 1), slice(end, end + 1 or None))]
    step = out.strides[-1] * (1 if end else -1)
    misread(edge, lambda x, _: (step, x.strides))[...] = 0


def reading_out(_, run, arguments):
    out = arguments["out"]
    before = out.copy()
    run(arguments)
    if is_float(out.dtype):
        out += 0 * before


def clearing_out_first(_, run, arguments):
    arguments["out"][...] = 0
    run(arguments)


class Fault(NamedTuple):
    name: str
    act: Callable
    #: The argument that it concerns, which a call must have for it to show.
    argument: str = "out"
    #: Whether the suite must find it even where it depends on a dtype, a format or an option.
    may_hide: bool = True

    def __str__(self):
        return self.name


def faults(operation, arguments):
    """All that a method could have, going by these arguments of one call."""
    for name in given(operation, arguments):
        yield Fault(f"ignores {name}", partial(ignoring_option, name, operation), name)
    for name, x in arguments.items():
        if not isinstance(x, ARRAY_TYPES):
            continue
        common = strides, inner_stride, outer_strides, offset
        for misjudge in *common, alignment, signs_of_strides, strides_of_zero:
            act = partial(ignoring_layout, misjudge, name, operation)
            yield Fault(f"ignores the {misjudge.__name__} of {name}", act, name, misjudge in common)
        act = partial(ignoring_dtype, name, operation)
        yield Fault(f"ignores the dtype of {name}", act, name, may_hide=False)
    for part in "element", "row", "column":
        yield Fault(f"spoils the last {part}", partial(spoiling, part, operation))
        yield Fault(f"leaves the last {part}", partial(not_writing, part, operation))
    yield Fault("writes past the end", partial(writing_at, -1, operation))
    yield Fault("writes before the start", partial(writing_at, 0, operation))
    yield Fault("reads out", partial(reading_out, operation), may_hide=False)
    yield Fault("clears out first", partial(clearing_out_first, operation), may_hide=False)


def faulty(operation, takes, on_device):
    """A backend of one method. It has its `fault`, if any, on the calls for which `shows` holds."""

    def compute(self, *arguments, out):
        def run(arguments):
            *values, out = arguments.values()
            getattr(FALLBACK, operation)(*values, out=out)

        arguments = named(operation, arguments, out)
        with np.errstate(all="ignore"):
            self.fault.act(run, arguments) if self.fault and self.shows(arguments) else run(
                arguments
            )

    @wraps(getattr(kp.Backend, operation))
    def method(self, *arguments, out=None):
        if on_device:
            return self.launch(partial(compute, self), *arguments, out=out)
        compute(self, *arguments, out=out)
        return out

    class Faulty(StandIn if on_device else kp.Backend):
        name, fault = "faulty", None
        writes_transposed = frozenset({"attention"})

        def implements(self, name):
            return name == operation

        def declines(self, call):
            return None if takes(named(operation, call.arguments, call.out)) else "not this form"

    setattr(Faulty, operation, kp.recordable(method) if on_device else method)
    return Faulty()
