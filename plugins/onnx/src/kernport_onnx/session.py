"""`InferenceSession`, with onnxruntime's interface."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

import kernport as kp
from kernport.dispatch import contained
from kernport.errors import unknown
from kernport.routing import find_backend
from kernport_graph import TensorList
from kernport_onnx.files import Source
from kernport_onnx.importer import import_model
from kernport_onnx.options import DEFAULT_PROVIDER, ModelMetadata
from kernport_onnx.signature import NodeArg
from kernport_onnx.values import is_numeric


class InferenceSession:
    """A model, ready to run. Any number of threads may run it at once.

    `providers` may name kernport's backends, and the model then runs on the device of the first.
    onnxruntime's names, such as "CPUExecutionProvider", leave the choice to kernport.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
    ) -> None:
        providers = [providers] if isinstance(providers, str) else providers or ()
        named = (each[0] if isinstance(each, tuple | list) else each for each in providers)
        self._backends = [find_backend(x) for x in named if not str(x).endswith("Provider")]
        self._model = model = import_model(path_or_bytes)
        self._places = {each.name: at for at, each in enumerate(model.outputs)}
        if threads := getattr(sess_options, "intra_op_num_threads", 0):
            kp.set_threads(threads)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names the model's file, so that processes share the pages that they map."""
        file, providers = self._model.file, tuple(each.name for each in self._backends)
        return _reopen, (file.source, file.checksum(), providers)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._model.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._model.overridable)

    def get_providers(self) -> list[str]:
        return [each.name for each in self._backends] or [DEFAULT_PROVIDER]

    def get_modelmeta(self) -> ModelMetadata:
        model = self._model.file.model
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version,
            {each.key: each.value for each in model.metadata_props},
        )

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The outputs that are named, or all of them, as new arrays."""
        if isinstance(output_names, str) or not isinstance(input_feed, Mapping):
            raise kp.DTypeError("run takes a list of output names or None, and a dict of inputs")
        for name in output_names or ():
            if name not in self._places:
                raise kp.InvalidArgument(unknown("output", name, self._places))
        self._model.file.check_unchanged()
        overrides = self._overrides(input_feed)
        values = [each.taken_from(input_feed) for each in self._model.inputs]
        run = self._run_on_backends if self._backends else self._model.function
        results = run(*values, **overrides)
        outputs = self._model.outputs
        places = [self._places[x] for x in output_names] if output_names else range(len(outputs))
        return [
            results[at].tolist() if outputs[at].holds_maps else _on_host(results[at])
            for at in places
        ]

    def _overrides(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The function's keyword for the feeds that are none of its inputs."""
        if not (others := feeds.keys() - [each.name for each in self._model.inputs]):
            return {}
        known = {each.name: each for each in (*self._model.inputs, *self._model.overridable)}
        if wrong := others - known.keys():
            raise kp.InvalidArgument(unknown("input", min(wrong, key=str), known))
        return {"overrides": {name: known[name].taken_from(feeds) for name in sorted(others)}}

    @contained
    def _run_on_backends(self, *values: Any, **overrides: Any) -> list[Any]:
        device = self._backends[0].device
        moved = [kp.to_device(x, device) if _is_movable(x) else x for x in values]
        with kp.using(*self._backends):
            return self._model.function(*moved, **overrides)


def _is_movable(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_numeric(value.dtype)


def _reopen(source: Path | bytes, checksum: int, providers: tuple[str, ...]) -> InferenceSession:
    from multiprocessing import parent_process

    # A pool sends its workers the session with every task, and they should trace it once.
    return (_open_once if parent_process() else _open)(source, checksum, providers)


def _open(source: Path | bytes, checksum: int, providers: tuple[str, ...]) -> InferenceSession:
    session = InferenceSession(source, providers=providers)
    if session._model.file.checksum() != checksum:
        raise kp.FileError(f"{source!s} no longer holds the model that was pickled")
    return session


_open_once = lru_cache(maxsize=4)(_open)


def _on_host(result: Any) -> Any:
    if isinstance(result, TensorList):
        return [np.array(item) for item in result.items()]
    if isinstance(result, list):
        return [*map(_on_host, result)]
    if isinstance(result, np.ndarray) and isinstance(next(result.flat, None), dict):
        return result.tolist()  # Maps, in an output that declares no type.
    return None if result is None else np.require(result, requirements=["E", "W"])
