"""A backend in the sense of `onnx.backend.base`, which `onnx.backend.test` can check."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

import kernport as kp
from kernport_onnx.session import InferenceSession


class PreparedModel(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the model's order, or the only array."""
        if not isinstance(inputs, Mapping):
            names = [each.name for each in self.session.get_inputs()]
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) > len(names):
                raise kp.InvalidArgument(f"the model takes {len(names)} inputs, not {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=False))
        outputs = namedtupledict("Outputs", [each.name for each in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class KernportBackend(Backend):
    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise kp.Unsupported(f"the device must be 'CPU', not {device!r}")
        return PreparedModel(InferenceSession(model))

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=False))
        given = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        made = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = options.get("opset_version", 1 if node.domain else defs.onnx_opset_version())
        graph = helper.make_graph([node], node.op_type, given, made)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


is_compatible = KernportBackend.is_compatible
prepare = KernportBackend.prepare
run_model = KernportBackend.run_model
run_node = KernportBackend.run_node
supports_device = KernportBackend.supports_device
