"""A list of launches that runs in one native call. A direct call is a batch replayed once."""

import math
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

import kernport as kp
from kernport_jit.kernel import Kernel, address_of, encode
from kernport_jit.library import Library
from kernport_jit.runtime.cpython import as_builtin, fingerprint
from kernport_jit.runtime.relocation import Relocated
from kernport_jit.runtime.scheduler import Launch

# Costs are rough nanoseconds on one core. They steer scheduling, and never change a result.
_GRAIN = 1_500  # Less than this is not worth handing to a worker that is awake.
_SLICE = 250_000_000  # Python gets to handle Ctrl-C this often.

capturing: ContextVar["Batch | None"] = ContextVar("capturing", default=None)


class _Slice:
    """The launches of one native call."""

    def __init__(self) -> None:
        self.words = array("q")
        self.cost = 0.0
        #: Which words start a launch, and which hold the address of an array.
        self.kernels: dict[int, Kernel] = {}
        self.addresses: list[int] = []

    def check(self, status: int) -> None:
        if status:
            name = self.kernels[status - 1].name
            raise kp.OutOfRange(f"{name} was given an index or a length outside its array")


class Batch(kp.Recording):
    def __init__(self, library: Library) -> None:
        self.library, self.isa = library, library.isa
        self.slices = [_Slice()]
        #: Whether a launch has an address in a table, where relocation would not find it.
        self.pinned = False
        self._launched: list[tuple[Any, ...]] = []
        self._kept: list[Any] = []
        self._lent: list[kp.Array] = []
        self._spare: list[kp.Array] = []
        self._shares = False

    def launch(self, kernel: Kernel, tasks: int, cost: float, *arguments: Any) -> None:
        """Append `kernel(task, *arguments)` for each task. `cost` is that of all of them."""
        signature, words, addresses = encode(arguments)
        function = self.library.address(kernel, signature)
        self._launched.append(arguments)
        each = max(cost / tasks, 1.0)
        grain, most = math.ceil(_GRAIN / each), math.ceil(_SLICE / each)
        for start in range(0, tasks, most):
            stop = min(start + most, tasks)
            if self.slices[-1].cost + each * (stop - start) > _SLICE and self.slices[-1].words:
                self.slices.append(_Slice())
            piece = self.slices[-1]
            piece.kernels[len(piece.words)] = kernel
            piece.addresses += [len(piece.words) + Launch.ARGUMENTS + at for at in addresses]
            piece.words.extend(
                [function, start, stop, grain, Launch.ARGUMENTS + len(words), *words]
            )
            piece.cost += each * (stop - start)

    def keep(self, arrays: object) -> None:
        """Keep memory alive that a launch reaches other than through its arguments."""
        self._kept.append(arrays)

    def distance(self, origin: kp.Array, constant: kp.Array) -> int:
        """The bytes from one constant to another, which a launch may reach by way of the first.

        Subtracting addresses would not do: an export moves the two apart.
        """
        self.keep(constant)
        return address_of(constant) - address_of(origin)

    def share(self, scratch: list[Any]) -> None:
        self._spare, self._shares = scratch, True

    def temporary(self, shape: tuple[int, ...], dtype: Any) -> kp.Array:
        """Memory for the launches of the current operation. The next reuses it."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        fitting = (index for index, block in enumerate(self._spare) if block.size >= nbytes)
        index = next(fitting, None)
        if self._shares:  # Blocks that double stay few, however many sizes come.
            nbytes = 1 << nbytes.bit_length()
        self._lent.append(kp.HOST.allocate(nbytes) if index is None else self._spare.pop(index))
        return np.ndarray(shape, dtype, self._lent[-1])

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Temporaries taken inside are free for reuse afterwards."""
        before = len(self._lent)
        yield
        self._spare[:] = sorted(self._spare + self._lent[before:], key=len)
        del self._lent[before:]

    def fuses(self, formula: Any, out: kp.Array) -> bool:
        """Whether a kernel can be compiled to end with this formula."""
        return True

    def capture(self, operation: Callable[[], object]) -> None:
        token = capturing.set(self)
        try:
            with self.scope():
                operation()
        finally:
            capturing.reset(token)

    def replay(self) -> None:
        for piece in self.slices:
            threads = kp.get_threads() if piece.cost >= self.isa.worth_sharing else 1
            piece.check(self.library.run(piece.words, threads))

    def fingerprinter(self) -> Callable[[tuple[Any, ...]], Hashable]:
        return as_builtin(self.library.address(fingerprint))

    def relocatable(self, arguments: Sequence[Any]) -> Callable[[tuple[Any, ...]], None] | None:
        piece, *others = self.slices
        launched = [x for each in self._launched for x in each if isinstance(x, np.ndarray)]
        if (
            others
            or self.pinned
            or not (moved := Relocated.of(piece.words, piece.addresses, arguments, self._spare))
        ):
            return None
        kept = self._kept, [x for x in launched if not moved.moves(x)]
        return moved.replayer(self.library, piece.cost >= self.isa.worth_sharing, piece.check, kept)
