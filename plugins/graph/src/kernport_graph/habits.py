"""NumPy's own functions on traced tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import kernport as kp
from kernport.arguments import as_axis, broadcast
from kernport.views import View
from kernport_graph.derived import broadcast_to
from kernport_graph.host import host_call
from kernport_graph.sizes import Size


def apply_on_host(ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
    """A ufunc that is no operation of kernport's, such as that of `//`."""
    inputs = [np.asarray(x) if isinstance(x, bool | np.generic | list) else x for x in inputs]
    kinds = [int if type(x) is Size else getattr(x, "dtype", type(x)) for x in inputs]
    try:
        dtypes = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))[ufunc.nin :]
    except TypeError as error:
        raise kp.DTypeError(str(error)) from error
    shape = broadcast(*(getattr(x, "shape", ()) for x in inputs))
    returns: Any = [(shape, dtype) for dtype in dtypes]
    quietly = np.errstate(all="ignore")(ufunc)
    results = host_call(quietly, *inputs, name=ufunc.__name__, returns=returns)
    results = tuple(replace(each, is_scalar=not shape) for each in results)
    return results if ufunc.nout > 1 else results[0]


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return kp.concat([_expand_dims(x, axis) for x in arrays], axis)


def _expand_dims(x: Any, axis: int) -> Any:
    axis = as_axis(axis, (*x.shape, 1))
    return x[(*[slice(None)] * axis, None, ...)]


def _squeeze(x: View, axis: int | None = None) -> View:
    if axis is None:
        return x.reshape([size for size in x.shape if size != 1])
    axis = as_axis(axis, x.shape)
    return x.reshape(x.shape[:axis] + x.shape[axis + 1 :])


#: Those that NumPy would not hand to a tensor's own methods.
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.broadcast_to: broadcast_to,
    np.concatenate: kp.concat,
    np.expand_dims: _expand_dims,
    np.reshape: lambda x, shape: x.reshape(shape),
    np.squeeze: _squeeze,
    np.stack: stack,
    np.transpose: lambda x, axes=(): x.transpose(axes),
    np.where: kp.where,
}
