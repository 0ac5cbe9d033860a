"""How a window slides over an image, in convolution and pooling."""

from typing import Any, NamedTuple, TypeAlias

from kernport.arguments import as_integer
from kernport.errors import InvalidArgument, ShapeError

Pair: TypeAlias = tuple[int, int]


class Window(NamedTuple):
    """Each field has the height first, and then the width. Padding is (before, after) for each."""

    size: Pair
    stride: Pair
    dilation: Pair
    padding: tuple[Pair, Pair]

    @classmethod
    def of(cls, size: Any, stride: Any, dilation: Any, padding: Any) -> "Window":
        """Each may be one number for both axes, and each axis's padding one for both ends."""
        above, beside = (_pair("padding", each, 0) for each in _twice("padding", padding))
        sizes = _pair("the window", size, 1), _pair("stride", stride, 1)
        return cls(*sizes, _pair("dilation", dilation, 1), (above, beside))

    @property
    def reach(self) -> Pair:
        """The pixels that the window spans."""
        height, width = (
            (n - 1) * step + 1 for n, step in zip(self.size, self.dilation, strict=True)
        )
        return height, width

    def positions(self, image: tuple[int, ...]) -> Pair:
        """The height and width of the result, for an array whose last axes are an image."""
        padded = [size + sum(ends) for size, ends in zip(image[-2:], self.padding, strict=True)]
        if padded[0] < self.reach[0] or padded[1] < self.reach[1]:
            raise ShapeError(f"a window that spans {self.reach} does not fit in {tuple(padded)}")
        height, width = ((padded[at] - self.reach[at]) // self.stride[at] + 1 for at in (0, 1))
        return height, width


def _twice(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise InvalidArgument(f"{name} must be one number or two, not {value}")
    return value[0], value[1]


def _pair(name: str, value: Any, least: int) -> Pair:
    first, second = (as_integer(name, each) for each in _twice(name, value))
    if not least <= min(first, second) <= max(first, second) < 1 << 24:
        raise InvalidArgument(f"{name} must be from {least} to {(1 << 24) - 1}, not {value}")
    return first, second
