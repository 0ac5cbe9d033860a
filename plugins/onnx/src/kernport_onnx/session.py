"""`InferenceSession`, with onnxruntime's interface."""

from collections.abc import Mapping, Sequence
from typing import Any

import kernport as kp
from kernport.errors import unknown
from kernport_onnx.files import Source
from kernport_onnx.importer import import_model
from kernport_onnx.signature import NodeArg


class InferenceSession:
    """A model, ready to run. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
    ) -> None:
        self._model = import_model(path_or_bytes)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._model.outputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The outputs named, or all of them."""
        model = self._model
        if missing := [each.name for each in model.inputs if each.name not in input_feed]:
            raise kp.InvalidArgument(f"input {missing[0]!r} is missing from the feeds")
        names = [each.name for each in model.outputs]
        for name in output_names or ():
            if name not in names:
                raise kp.InvalidArgument(unknown("output", name, names))
        results = model.function(*(each.checked(input_feed[each.name]) for each in model.inputs))
        return [results[names.index(name)] for name in output_names] if output_names else results
