"""How a window slides over any number of axes, in convolution and pooling."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

import kernport as kp
from kernport import Array
from kernport.errors import unknown
from kernport_onnx.lowering.arrays import along, constant, padded, stack, with_size

Sizes: TypeAlias = Sequence[int] | None

_AUTO_PADS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"


class Axis(NamedTuple):
    """How a window slides along one axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def slack(self, length: int) -> int:
        """By how much the padded length exceeds the window's reach."""
        return length + sum(self.padding) - self.reach

    def positions(self, length: int) -> int:
        if self.slack(length) < 0:
            room = int(length + sum(self.padding))
            raise kp.ShapeError(f"a window that spans {int(self.reach)} does not fit in {room}")
        return self.slack(length) // self.stride + 1

    def sharing(self, total: int, auto_pad: str) -> "Axis":
        """With so much padding, of which an odd one goes to the end that `auto_pad` names."""
        less, more = total // 2, total - total // 2
        return self._replace(padding=(less, more) if auto_pad == "SAME_UPPER" else (more, less))

    def for_length(self, length: int, auto_pad: str) -> "Axis":
        if auto_pad not in _AUTO_PADS:
            raise kp.InvalidArgument(unknown("auto_pad", auto_pad, _AUTO_PADS))
        if not auto_pad.startswith("SAME"):
            return self
        return self.sharing(max(self.reach - (int((length - 1) % self.stride) + 1), 0), auto_pad)


def axes_of(size: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes) -> list[Axis]:
    count = len(size)
    strides, dilations = strides or [1] * count, dilations or [1] * count
    pads = pads or [0] * 2 * count
    if (len(strides), len(dilations), len(pads)) != (count, count, 2 * count):
        raise kp.ShapeError(f"its strides, dilations and pads are not those of {count} axes")
    if min(*size, *strides, *dilations) < 1 or min(pads) < 0:
        raise kp.InvalidArgument("its window and steps must be positive, and no pad negative")
    ends = zip(pads[:count], pads[count:], strict=True)
    return [Axis(*each) for each in zip(size, strides, dilations, ends, strict=True)]


def fitted(axes: Sequence[Axis], x: Array, auto_pad: str) -> list[Axis]:
    if x.ndim != len(axes) + 2:
        raise kp.ShapeError(f"its window has {len(axes)} axes, and its input has {x.ndim}")
    return [axis.for_length(n, auto_pad) for axis, n in zip(axes, x.shape[2:], strict=True)]


def in_two_axes(function: Callable[..., Array], x: Array, axes: Sequence[Axis]) -> Array:
    """Call `function(images, size, stride, dilation, padding)`. A sequence is one row."""
    if len(axes) == 2:
        return function(x, *zip(*axes, strict=True))
    return in_two_axes(function, x[:, :, None], [Axis(1), *axes])[:, :, 0]


def taps(x: Array, at: int, axis: Axis, fill: Array | float) -> list[Array]:
    """For each element of the window, a view of what it meets at each position."""
    span = (axis.positions(x.shape[at]) - 1) * axis.stride + 1
    fill = constant(fill, x.dtype) if isinstance(fill, int | float) else fill
    x = padded(x, at, *axis.padding, fill)
    starts = range(0, axis.reach, axis.dilation)
    return [along(x, at, slice(start, start + span, axis.stride)) for start in starts]


def fold(combine: Callable[..., Array], x: Array, at: int, axis: Axis, fill: float = 0) -> Array:
    """Any pooling along one axis, by elementwise operations on views."""
    return reduce(combine, taps(x, at, axis, fill))


def windows(x: Array, at: int, axis: Axis, fill: Array | float) -> Array:
    """The elements of each window, along a new first axis."""
    return stack(taps(x, at, axis, fill), 0)


def spaced(x: Array, at: int, stride: int) -> Array:
    """x with zeros after each element of an axis, which grows by the factor `stride`."""
    columns = x.reshape(with_size(x.shape, at, x.shape[at], 1))
    columns = padded(columns, at + 1, 0, stride - 1, constant(0, x.dtype))
    return columns.reshape(with_size(x.shape, at, x.shape[at] * stride))
