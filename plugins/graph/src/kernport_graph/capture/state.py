"""All that one trace has read besides its array arguments."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from kernport.calls import ARRAY_TYPES
from kernport_graph import trees
from kernport_graph.capture import kinds
from kernport_graph.capture.frames import follow
from kernport_graph.capture.guards import Verdict
from kernport_graph.capture.kinds import Unreplayable
from kernport_graph.capture.reads import Reads
from kernport_graph.tracing import current_tracer


class Capture:
    """`objects` are the function and those of its arguments that may have state."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._reads: Reads | None = Reads(objects)
        self.guards, self.arrays = self._reads.guards, self._reads.arrays

    def holds(self, objects: Sequence[Any]) -> bool:
        return self._check(*objects) is Verdict.HOLD and self.arrays.are_unchanged()

    def is_obsolete(self, objects: Sequence[Any]) -> bool:
        return self._check(*objects) is Verdict.OBSOLETE or not self.arrays.are_unchanged()

    def call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Call the function within its trace, once. If it is `Unreplayable`, it is taken back."""
        reads, self._reads, tracer = self._reads, None, current_tracer()
        assert reads
        assert tracer
        tracer.arrays = self.arrays
        given = trees.map_leaves(lambda leaf: leaf, (arguments, options))
        try:
            result = follow(reads, function, arguments, options)
            # The function has been given copies of the caller's containers.
            if trees.map_leaves(id, given) != trees.map_leaves(id, (arguments, options)):
                raise Unreplayable("it changes a container among its arguments")
            trees.map_leaves(self._check_result, result)
            self.arrays.check_order()
        except Unreplayable:
            reads.undo()
            raise
        return result

    def seal(self) -> None:
        """Let go of the objects."""
        self.arrays.seal()
        self._check = self.guards.seal()

    def _check_result(self, leaf: Any) -> None:
        """Every replay gives this same object, so it can be none that the call has made."""
        leaf = leaf.__self__ if isinstance(leaf, MethodType) else leaf
        lasts = kinds.is_immutable(leaf) and not getattr(leaf, "__closure__", None)
        if not (lasts or self.guards.is_outside(leaf) or isinstance(leaf, ARRAY_TYPES)):
            raise Unreplayable(f"it returns a {type(leaf).__name__}")
