"""Random nodes of each ONNX operator, for comparison with onnxruntime.

Every module in `operators` declares generators, and where onnxruntime departs from the spec:

    @generates("Softmax", "LogSoftmax")
    def softmax(draw):
        x = draw.array(draw.shape(least_rank=1), draw.dtype("T"), edges=True)
        return draw.node(x, axis=draw.maybe(draw.axis(x.ndim)))

    @departs("Softmax", right=by_reference)
    def softmax_of_infinity(node):
        "The reason."
        return np.isinf(node.inputs[0]).any()
"""

from tests.plugins.onnx.generated.comparison import by_onnxruntime, by_reference, departs, generates

__all__ = ["by_onnxruntime", "by_reference", "departs", "generates"]
