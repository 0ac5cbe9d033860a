"""Operators that move elements without looking at them."""

from tests.plugins.onnx.generated import generates


@generates("Transpose")
def transpose(draw):
    x = draw.array(draw.shape(most_rank=5), draw.dtype())
    return draw.node(x, perm=draw.maybe(draw.permutation(x.ndim) or None))


@generates("Unsqueeze")
def unsqueeze(draw):
    x, count = draw.array(draw.shape(), draw.dtype()), draw.integer(1, 3)
    return draw.node(x, axes=draw.axes(x.ndim + count, count))
