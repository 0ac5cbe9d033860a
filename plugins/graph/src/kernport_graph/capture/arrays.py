"""The NumPy arrays that a trace meets besides its arguments, and who reads and writes them.

A replay repeats the graph's calls, and nothing that NumPy did while they were traced. So what NumPy
read must be unchanged, and the two must not have depended on each other's writes.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import kernport as kp
from kernport.exchange import to_array
from kernport.ownership import frozen, is_frozen, owner_of
from kernport_graph.capture import guards
from kernport_graph.capture.guards import Guards
from kernport_graph.capture.kinds import Unreplayable, is_array_like
from kernport_graph.graph import Buffer, Tensor, buffers


class _Snapshot(NamedTuple):
    array: Any
    place: Any
    contents: bytes

    @classmethod
    def of(cls, array: Any, place: Any) -> "_Snapshot":
        return cls(array, place, np.asarray(_as_numpy(array)[place]).tobytes())

    def is_current(self) -> bool:
        array = np.asarray(_as_numpy(self.array)[self.place])
        if not array.flags.c_contiguous or array.dtype.hasobject:
            return array.tobytes() == self.contents
        raw = array.reshape(-1).view(np.uint8).data  # Unlike `==`, this compares without a copy.
        return len(raw) == len(self.contents) and self.contents.startswith(raw)


class Arrays:
    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        #: Those that can change and that the graph holds by reference, in the order of their use.
        self.held: list[np.ndarray] = []
        self._written: list[np.ndarray] = []
        #: What NumPy has read, with the contents that it found: outside, and after the graph had.
        self._pinned: dict[Hashable, _Snapshot] = {}
        self._watched: dict[Hashable, _Snapshot] = {}
        #: By its owner's id, the tensor that has taken over from a local array.
        self._locals: dict[int, tuple[np.ndarray, Tensor]] = {}
        self._copies: dict[Buffer, np.ndarray] = {}
        self._deferred: list[tuple[Any, Any]] = []

    def are_unchanged(self) -> bool:
        return not self._pinned or _unchanged(self._pinned)

    def alias(self, arguments: Sequence[kp.Array], written: Sequence[int]) -> bool:
        """Whether a write would have to show in an argument and in a captured array at once."""
        if self._written and any(_overlaps(x, self._written) for x in arguments):
            return True
        return bool(written) and any(_overlaps(arguments[at], self.held) for at in written)

    def touch(self, array: Any, index: Any = ...) -> None:
        """NumPy or Python is about to look into an array, or another library's, or a buffer."""
        key: Hashable = id(array), id(index)
        if isinstance(array, np.ndarray):
            if is_frozen(array):
                return
            if _overlaps(array, self._written) or id(owner_of(array)) in self._locals:
                raise Unreplayable("NumPy uses an array that a traced call has written to")
            key = array.ctypes.data, array.shape, array.strides, array.dtype, id(index)
            if key not in self._watched and _overlaps(array, self.held):
                self._watched[key] = _Snapshot.of(array, index)
            is_outside = self._guards.is_outside(array) or not _is_numpy_s(array)
            if is_outside and type(array) not in (np.ndarray, np.memmap):
                raise Unreplayable(f"NumPy uses a {type(array).__name__}")
        elif (is_outside := self._guards.is_outside(array)) and self._written:
            self.touch(_as_numpy(array))
        if is_outside and key not in self._pinned:
            self._pinned[key] = _Snapshot.of(array, index)

    def is_held(self, value: Any, since: int) -> bool:
        """Whether one of the latest calls has taken it by reference, and not as a copy."""
        if not isinstance(value, np.ndarray):
            if not is_array_like(value) or not self.is_held(_as_numpy(value), since):
                return False
            self._guards.read(value, guards.layout, None)
            return True
        if id(owner_of(value)) in self._locals:
            return len(self.held) > since
        return value.dtype.isnative and _overlaps(value, self.held[since:])

    def defer(self, function: Any) -> None:
        """A replay will call this function, with its variables as the trace has left them."""
        cells = getattr(function, "__closure__", None) or ()
        self._deferred += [(cell, guards.attribute(cell, "cell_contents")) for cell in cells]

    def traced(self, value: Any) -> Any:
        """An argument or a result as the graph should have it."""
        if not isinstance(value, np.ndarray) or is_frozen(value):
            return value
        if any(_overlaps(value, [each.array]) for each in self._watched.values()):
            self.check_order()
        self.held.append(value)
        if not (local := self._locals.get(id(owner_of(value)))):
            return value
        owner, whole = local
        offset = value.ctypes.data - owner.ctypes.data
        if value.dtype != owner.dtype or not value.flags.aligned:
            raise Unreplayable("it views an array that it writes to as another dtype")
        return replace(whole, shape=value.shape, strides=value.strides, offset=offset)

    def written(self, out: Any, is_nested: bool) -> Any:
        """As `traced`, for where a call writes. A local array starts afresh in each run."""
        is_array = isinstance(out, np.ndarray)
        if self._copies.keys() & buffers(out) or _overlaps(out, [*self._copies.values()]):
            raise Unreplayable("it writes to an array that it has also given to as_tensor")
        if is_array and self._guards.is_outside(out):
            self._written.append(out)
        elif is_array and id(owner := owner_of(out)) not in self._locals:
            if is_nested or not _is_numpy_s(out):
                raise Unreplayable("it writes to an array that may or may not outlive the call")
            self._locals[id(owner)] = owner, kp.copy(frozen(owner.flatten("K")))
        return self.traced(out)

    def copied(self, array: np.ndarray, copy: Tensor) -> None:
        """The graph takes a copy to stand for the array itself."""
        self._copies[copy.storage] = array

    def check_order(self) -> None:
        if not _unchanged(self._watched):
            raise Unreplayable("NumPy changes an array that a traced call has read")
        if any(guards.attribute(cell, "cell_contents") is not x for cell, x in self._deferred):
            raise Unreplayable("it assigns to a variable that a host function reads")

    def seal(self) -> None:
        kept = (x for x in self.held if self._guards.is_outside(x) or not _is_numpy_s(x))
        pinned = (x for x, *_ in self._pinned.values() if isinstance(x, np.ndarray))
        self.held = [*{id(x): x for x in (*kept, *pinned)}.values()]
        self._watched, self._locals, self._copies, self._deferred = {}, {}, {}, []


def _is_numpy_s(array: np.ndarray) -> bool:
    """Other memory may have owners that no guard has met."""
    return isinstance(owner_of(array), np.ndarray)


def _overlaps(array: Any, others: Sequence[np.ndarray]) -> bool:
    return isinstance(array, np.ndarray) and any(np.may_share_memory(array, x) for x in others)


def _as_numpy(array: Any) -> np.ndarray:
    try:
        return np.asarray(to_array(array))
    except Exception as error:
        raise Unreplayable(f"it uses a {type(array).__name__} that NumPy cannot read") from error


def _unchanged(snapshots: dict[Hashable, _Snapshot]) -> bool:
    return all(each.is_current() for each in snapshots.values())
