"""Small models written as text, and their comparison with other implementations."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import kernport as kp
from kernport_onnx import InferenceSession
from kernport_onnx.reference import NAME


def model(graph, opset=21, **initializers):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "mine": 1]>'
    result = onnx.parser.parse_model(f"{header} {graph}")
    tensors = (onnx.numpy_helper.from_array(x, name) for name, x in initializers.items())
    result.graph.initializer.extend(tensors)
    return result


def session(graph, opset=21, **initializers):
    return InferenceSession(model(graph, opset, **initializers).SerializeToString())


def reference(message):
    return ReferenceEvaluator(message)


def onnxruntime(message):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = message.SerializeToString() if isinstance(message, onnx.ModelProto) else message
    return onnxruntime.InferenceSession(source, options)


def assert_close(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, list):
        for ours, theirs in zip(found, wanted, strict=True):
            assert_close(ours, theirs)
    else:
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5, strict=True)


def assert_agrees(peer, message, *feeds):
    """One session serves all the feeds, so each after the first meets the traces of the others."""
    ours, theirs = InferenceSession(message), peer(message)
    for each in feeds:
        assert_close(ours.run(None, each), theirs.run(None, each))
    return ours


def profile_of(session, feeds):
    """Each operation of a run, with its backend. Reading `rows` would measure the roofs."""
    with kp.profile() as profile:
        session.run(None, feeds)
    return {(operation, backend.name) for operation, backend, *_ in profile._entries}


def reference_operators(session, feeds):
    return {name.split()[-1] for name, _ in profile_of(session, feeds) if NAME in name}
