"""The random choices of which a generator makes a node."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from tests.plugins.onnx.generated import schemas

WORDS = ["", "a", "A", "b", "the", "The", "a b", " a  b ", "a,b,,c", "zoo", "é", "1", "-2.5"]


@dataclass
class Node:
    operator: str
    opset: int
    #: An array, a list of arrays, a dict, or None for an optional input that is left out.
    inputs: list
    attributes: dict
    #: For each output, whether it is asked for.
    outputs: list[bool]
    #: Multiplies the tolerance for floats, where the operator loses digits in any implementation.
    slack: float = 1
    #: By how much integers may differ, where they are rounded from floats.
    off_by: int = 0
    #: `compare(found, wanted)` of the lists of outputs, where their values need not be the same.
    compare: Callable | None = None
    #: What its subgraphs read from outside, by name.
    captures: dict = field(default_factory=dict)

    @property
    def schema(self):
        return schemas.schemas()[self.operator][self.opset]

    def __getitem__(self, name):
        """The attribute or the input of this name, or None."""
        names = (each.name for each in self.schema.inputs)
        return (dict(zip(names, self.inputs, strict=False)) | self.attributes).get(name)


class Draw:
    """A generator is called once for each run of a session, and must make the same attributes.

    Every choice is therefore the same in all runs, but that `size`, `shape`, `array`, `integers`
    and `varying` may differ. An input that comes out the same may become an initializer.
    """

    def __init__(self, operator, seed, run):
        self.operator, self._run = operator, run
        self._random = random.Random(f"{operator} {seed}")
        self.opset = self.choice(self.choice(schemas.runnable(operator)))
        self.schema = schemas.schemas()[operator][self.opset]
        self._varying_sizes = self.choice([0, 0.5, 1])
        self._degenerate_sizes = self.choice([0, 0, 0.1, 0.4])

    # Each choice takes one random number, so that the runs stay in step whatever their sizes.

    def chance(self, probability=0.5):
        return self._random.random() < probability

    def uniform(self, low, high):
        """A number that float32 holds, as an attribute does."""
        return float(np.float32(self._random.uniform(low, high)))

    def integer(self, low, high):
        """Both ends are included."""
        return low + int(self._random.random() * (high - low + 1))

    def choice(self, options):
        return options[self.integer(0, len(options) - 1)]

    def maybe(self, value, probability=0.7):
        """The value, or None, which leaves an input or an attribute out."""
        return value if self.chance(probability) else None

    def flag(self):
        return self.choice([None, 0, 1, 1])

    def permutation(self, count):
        return self.varying(0).permutation(count).tolist()

    def varying(self, probability=0.5):
        """A NumPy generator, which differs between the runs with this probability."""
        return np.random.default_rng(
            [self.integer(0, 1 << 48), self._run * self.chance(probability)]
        )

    def has(self, name):
        """Whether the operator has such an attribute or input in this opset."""
        return name in _parameters(self.schema)

    def dtype(self, constraint="T", kinds=None):
        """One that the constraint allows, perhaps only of some kinds, such as "fiu"."""
        options = schemas.dtypes(self.operator, self.opset, constraint)
        options = [each for each in options if not kinds or kind_of(each) in kinds]
        return self.choice(options + [each for each in options if each == np.float32] * 2)

    def axis(self, ndim):
        """Negative ones came with opset 11."""
        return self.integer(-ndim if self.opset >= 11 or self.schema.domain else 0, ndim - 1)

    def axes(self, ndim, count=None):
        """Distinct axes in any order: so many, or at least one."""
        count = self.integer(min(1, ndim), ndim) if count is None else count
        chosen = self.permutation(ndim)[:count]
        return [axis - ndim * (self.chance() and self.opset >= 11) for axis in chosen]

    def size(self, least=0, most=6, fixed=False):
        """Often 0 or 1, if allowed. One on which an attribute depends must be `fixed`."""
        rng = self.varying(0 if fixed else self._varying_sizes)
        if rng.random() < self._degenerate_sizes:
            return min(max(least, int(rng.integers(2))), most)
        return int(rng.integers(min(max(least, 1), most), most + 1))

    def shape(self, rank=None, least_rank=0, most_rank=4, least=0, most=6):
        """One axis is now and then long enough for whole vectors and a tail."""
        rank = self.integer(least_rank, most_rank) if rank is None else rank
        long = self.integer(0, 5 * rank)
        return tuple(self.size(least, most * 12 if at == long else most) for at in range(rank))

    def broadcastable(self, shape):
        """A shape that broadcasts to this one."""
        if self.chance(0.4):
            return tuple(shape)
        kept = shape[self.choice([0, self.integer(0, len(shape))]) :]
        return tuple(1 if self.chance(0.3) else size for size in kept)

    def integers(self, shape, low, high, dtype=np.int64):
        """Both ends are included, and may be arrays."""
        return np.asarray(self.varying().integers(low, np.maximum(low, high), shape, dtype, True))

    def array(self, shape, dtype=np.float32, low=-4, high=4, edges=False):
        """Values in a range, at times with many ties.

        With `edges`, at times also NaN, infinities, zeros and the dtype's extremes; or some of a
        list of values, if it is one.
        """
        rng, dtype = self.varying(), np.dtype(dtype)
        if (kind := kind_of(dtype)) == "O":
            return np.array(rng.choice(np.array(WORDS, object), shape), object)
        if kind == "b":
            return np.asarray(rng.random(shape) < rng.choice([0.1, 0.5, 0.9]))
        if kind == "f":
            x = rng.uniform(low, high, shape)
            x = np.clip(np.round(x * 2) / 2, low, high) if rng.random() < 0.3 else x
        else:
            limits = ml_dtypes.iinfo(dtype)
            x = rng.integers(
                max(math.ceil(low), limits.min), min(high, limits.max), shape, int, True
            )
        with np.errstate(all="ignore"):
            x = np.array(x).astype(dtype)
            if edges and rng.random() < 0.4:
                special = np.array(edges_of(dtype) if edges is True else edges).astype(dtype)
                places = np.asarray(rng.random(shape) < rng.choice([0.05, 0.3, 1]))
                x[places] = rng.choice(special, places.sum())
        return x

    def node(self, *inputs, outputs=1, slack=1, off_by=0, compare=None, **named):
        """The node. `outputs` is a count or a list of flags.

        A keyword is an attribute or an input, whichever this opset makes it, and is dropped if
        only other opsets have it. As an input, a Python number or list becomes int64 or float32.
        """
        known = {x for each in schemas.schemas()[self.operator].values() for x in _parameters(each)}
        assert named.keys() <= known, f"{self.operator} has no {named.keys() - known}"
        named = {name: value for name, value in named.items() if value is not None}
        later = [_tensor(named.get(each.name)) for each in self.schema.inputs[len(inputs) :]]
        inputs = [np.asarray(x) if isinstance(x, np.generic) else x for x in (*inputs, *later)]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {name: x for name, x in named.items() if name in self.schema.attributes}
        outputs = [True] * outputs if isinstance(outputs, int) else outputs
        return Node(self.operator, self.opset, inputs, attributes, outputs, slack, off_by, compare)


def kind_of(dtype):
    """As NumPy's, also for the types that it lacks."""
    name = np.dtype(dtype).name
    return "f" if "float" in name else name[0] if "int" in name else np.dtype(dtype).kind


def edges_of(dtype):
    if kind_of(dtype) == "f":
        limits = ml_dtypes.finfo(dtype)
        large, small = float(limits.max), float(limits.smallest_normal)
        return [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, large, -large, small, 100, -100, 1e-4]
    low, high = int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
    return np.array([low, low + 1, 0, 1, high // 2, high // 2 + 1, high - 1, high], dtype)


def _parameters(schema):
    return {*schema.attributes, *(each.name for each in schema.inputs)}


def _tensor(value):
    if value is None or isinstance(value, np.ndarray | np.generic):
        return value
    is_float = any(isinstance(each, float) for each in np.ravel(np.array(value, object)))
    return np.array(value, np.float32 if is_float else np.int64)
