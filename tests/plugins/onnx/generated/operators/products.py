"""Matrix products, attention, and arithmetic on quantized tensors."""

import numpy as np

from tests.plugins.onnx.generated import by_reference, departs, generates
from tests.plugins.onnx.generated.drawing import kind_of
from tests.plugins.onnx.generated.operators.reshaping import with_size
from tests.plugins.onnx.generated.schemas import code_of


def matmul_shapes(draw, vectors=0.15):
    stack, (rows, inner, columns) = draw.shape(most_rank=2, most=3), draw.shape(3)
    a = (inner,) if draw.chance(vectors) else (*draw.broadcastable(stack), rows, inner)
    b = (inner,) if draw.chance(vectors) else (*draw.broadcastable(stack), inner, columns)
    return a, b


@generates("MatMul")
def matmul(draw):
    dtype = draw.dtype()
    edges = kind_of(dtype) == "f" and draw.chance(0.2) and [np.nan, np.inf, 0]
    return draw.node(*(draw.array(x, dtype, edges=edges) for x in matmul_shapes(draw)), slack=10)


@generates("Gemm")
def gemm(draw):
    (rows, inner, columns), dtype = draw.shape(3), draw.dtype()
    turn_a, turn_b = draw.flag(), draw.flag()
    alpha, beta = (draw.choice([None, 1.0, 0.0, -1.0, draw.uniform(-2, 2)]) for _ in range(2))
    c = draw.array(draw.broadcastable((rows, columns)), dtype)
    return draw.node(
        draw.array((inner, rows) if turn_a else (rows, inner), dtype),
        draw.array((columns, inner) if turn_b else (inner, columns), dtype),
        draw.maybe(c) if draw.opset >= 11 else c,
        transA=turn_a,
        transB=turn_b,
        alpha=alpha,
        beta=beta,
        slack=10,
    )


@generates("Einsum")
def einsum(draw):
    sizes = dict(zip("abcZd", draw.shape(5, most=4), strict=True))
    stack, dtype = draw.maybe(draw.shape(most_rank=2, most=3), 0.3), draw.dtype()
    terms, inputs = [], []
    for _ in range(draw.choice([1, 2, 2, 2, 3])):
        axes = [[*sizes][at] for at in draw.permutation(5)[: draw.integer(0, 3)]]
        axes += axes[:1] * draw.chance(0.1)
        narrow = {axis for axis in axes if draw.chance(0.05)}
        shape = [1 if axis in narrow else sizes[axis] for axis in axes]
        if stack is not None and draw.chance(0.8):
            axes.insert(at := draw.integer(0, len(axes)), "...")
            shape[at:at] = [1 if draw.chance(0.2) else size for size in stack]
        terms.append(axes)
        inputs.append(draw.array(shape, dtype, -2, 2))
    equation = draw.choice([",", ", "]).join(map("".join, terms))
    if draw.chance(0.8):
        used = sorted({axis for term in terms for axis in term})
        kept = [used[at] for at in draw.permutation(len(used))]
        result = [axis for axis in kept if axis == "..." or draw.chance(0.7)]
        equation += draw.choice(["->", " -> "]) + "".join(result)
    return draw.node(*inputs, equation=equation, slack=20)


def einsum_by_numpy(node):
    wide = (x.astype(float) for x in node.inputs)  # NumPy has no einsum of bfloat16.
    return [np.asarray(np.einsum(node["equation"], *wide)).astype(node.inputs[0].dtype)]


@departs("Einsum", right=einsum_by_numpy)
def einsum_of_nothing(node):
    """It may divide by zero."""
    return any(x.size == 0 for x in node.inputs)


@generates("Det")
def determinant(draw):
    size = draw.size(0, 4)
    x = draw.array((*draw.shape(most_rank=2), size, size), draw.dtype(), -1, 1)
    return draw.node(x, slack=5)


@generates("Attention")
def attention(draw):
    dtype, batch, groups = draw.dtype("T1"), draw.size(1, 3), draw.integer(1, 3)
    heads, width, value_width = groups * draw.integer(1, 3), draw.integer(1, 9), draw.integer(1, 9)
    queries, past, is_flat = draw.size(1), draw.maybe(draw.size(), 0.4), draw.chance()
    keys = draw.choice([queries, draw.size(1, 40)])
    total = keys + (past or 0)

    def by_head(count, length, size):
        shape = (batch, length, count * size) if is_flat else (batch, count, length, size)
        return draw.array(shape, dtype, -2, 2)

    shape = (*draw.broadcastable((batch, heads)), queries, total)
    if draw.opset >= 24 and draw.chance(0.2):
        shape = (*shape[:-1], draw.size(1, total))
    mask = draw.array(shape, draw.choice([bool, dtype]), edges=[-np.inf])
    lengths = draw.integers(batch, 0, keys) if past is None and draw.chance(0.3) else None
    cached = past is not None
    return draw.node(
        by_head(heads, queries, width),
        by_head(groups, keys, width),
        by_head(groups, keys, value_width),
        draw.maybe(mask, 0.5),
        *(
            draw.array((batch, groups, past, n), dtype) if cached else None
            for n in (width, value_width)
        ),
        nonpad_kv_seqlen=lengths,
        is_causal=draw.flag(),
        q_num_heads=heads if is_flat else None,
        kv_num_heads=groups if is_flat else None,
        scale=draw.maybe(draw.uniform(0.05, 1), 0.4),
        softcap=draw.maybe(draw.choice([0.0, 2.0, 30.0]), 0.4),
        softmax_precision=draw.maybe(1, 0.2),
        qk_matmul_output_mode=draw.maybe(draw.integer(0, 3), 0.3),
        left_window_size=draw.maybe(draw.integer(-1, 4), 0.3),
        right_window_size=draw.maybe(draw.integer(-1, 4), 0.3),
        outputs=[True, cached, cached, True][: draw.choice([1 + 2 * cached] * 3 + [4])],
        slack=5,
    )


@departs("Attention", right=by_reference)
def causal_attention_to_more_new_keys(node):
    """With a cache, it lets queries see further than the spec if there are more new keys."""
    return (
        node["is_causal"]
        and node["past_key"] is not None
        and node["Q"].shape[-2] != node["K"].shape[-2]
    )


@departs("Attention", right=by_reference)
def masked_scores(node):
    """The scores that it gives are the lowest float where they are masked, and not -inf."""
    return len(node.outputs) > 3 and node["qk_matmul_output_mode"] == 2


@generates("RotaryEmbedding")
def rotary_embedding(draw):
    dtype, batch, length = draw.dtype(), draw.size(0, 3), draw.size()
    heads, half, is_flat = draw.integer(1, 3), draw.integer(1, 9), draw.chance()
    turned = draw.maybe(2 * draw.integer(0, half), 0.5)
    shape = (batch, length, heads * 2 * half) if is_flat else (batch, heads, length, 2 * half)
    positions = draw.maybe(draw.integers((batch, length), 0, 9))
    table = (*((batch, length) if positions is None else (10,)), (turned or 2 * half) // 2)
    return draw.node(
        draw.array(shape, dtype),
        *(draw.array(table, dtype, -1, 1) for _ in range(2)),
        positions,
        interleaved=draw.flag(),
        num_heads=heads if is_flat else draw.maybe(heads),
        rotary_embedding_dim=turned,
        slack=2,
    )


@generates("LinearAttention")
def linear_attention(draw):
    dtype, batch, length = draw.dtype(), draw.size(1, 3), draw.size(1, 5)
    groups, width, value_width = draw.integer(1, 2), draw.integer(1, 5), draw.integer(1, 5)
    heads = groups * draw.integer(1, 2)
    rule = draw.choice(["linear", "gated", "delta", "gated_delta"])

    def tokens(size, low=-0.5, high=0.5):
        return draw.array((batch, length, size), dtype, low, high)

    return draw.node(
        tokens(heads * width),
        tokens(groups * width),
        tokens(groups * value_width),
        draw.maybe(draw.array((batch, groups, width, value_width), dtype, -1, 1)),
        tokens(groups * draw.choice([1, width]), -1, 0) if "gated" in rule else None,
        tokens(draw.choice([1, groups]), 0, 1) if "delta" in rule else None,
        q_num_heads=heads,
        kv_num_heads=groups,
        update_rule=rule,
        scale=draw.maybe(draw.uniform(0.1, 1)),
        outputs=2,
        slack=3,
    )


@generates("CausalConvWithState")
def causal_convolution(draw):
    dtype, batch, channels, taps = (
        draw.dtype(),
        draw.size(1, 3),
        draw.integer(1, 9),
        draw.integer(1, 4),
    )
    return draw.node(
        draw.array((batch, channels, draw.size(1, 9)), dtype),
        draw.array((channels, 1, taps), dtype, -1, 1),
        draw.maybe(draw.array(channels, dtype)),
        draw.maybe(draw.array((batch, channels, taps - 1), dtype)),
        activation=draw.choice([None, "none", "silu", "swish"]),
        outputs=2,
        slack=3,
    )


def scaling(draw, shape):
    """The shape of the scales and zero points, and the attributes that go with it."""
    if not shape or not draw.has("axis") or draw.chance(0.3):
        return draw.choice([(), (), (1,)]), {}
    axis = draw.axis(len(shape))
    options = {"axis": draw.maybe(axis) if axis == 1 else axis}
    if not draw.has("block_size") or draw.chance():
        return (shape[axis],), options | {"block_size": draw.maybe(0, 0.2)}
    block = draw.integer(1, 4)
    return with_size(shape, axis, -(-shape[axis] // block)), options | {"block_size": block}


def scales(draw, shape, dtype=np.float32, exact=False):
    """Powers of two give ties, and no doubt about which way a quotient rounds."""
    if draw.chance() or exact:
        return np.asarray(2.0 ** draw.integers(shape, -6, 1)).astype(dtype), 0
    return draw.array(shape, dtype, 0.01, 1), 1


def levels(draw, shape, dtype):
    if kind_of(dtype) == "f":
        return draw.array(shape, dtype)
    return draw.array(shape, dtype, -300, 300, edges=True)


def zero_points(draw, shape, dtype):
    is_free = kind_of(dtype) != "f" and dtype != np.int32
    return levels(draw, shape, dtype) if is_free else np.zeros(shape, dtype)


@generates("QuantizeLinear")
def quantize(draw):
    inputs, shape = draw.schema.inputs, draw.shape()
    x = draw.array(shape, draw.dtype(inputs[0].type_str), edges=[1000, -1000, 60000, 0])
    dtype, (sizes, options) = draw.dtype(inputs[2].type_str), scaling(draw, shape)
    # onnxruntime divides in float32 whatever the scale's precision, which fine levels would show.
    exact = x.dtype != np.float32 and (dtype.itemsize > 1 or kind_of(dtype) == "f")
    scale, off_by = scales(draw, sizes, x.dtype if draw.opset >= 19 else np.float32, exact)
    zero = draw.maybe(zero_points(draw, sizes, dtype))
    named = draw.maybe(code_of(dtype), 0.5)
    return draw.node(
        x, scale, zero, output_dtype=named, saturate=draw.flag(), off_by=off_by, **options
    )


@generates("DequantizeLinear")
def dequantize(draw):
    inputs, shape = draw.schema.inputs, draw.shape()
    x, (sizes, options) = levels(draw, shape, draw.dtype(inputs[0].type_str)), scaling(draw, shape)
    scale, _ = scales(draw, sizes, draw.dtype(inputs[1].type_str) if draw.opset >= 19 else "f")
    named = draw.maybe(code_of(draw.choice([scale.dtype, np.float32, np.float16])), 0.3)
    zero = draw.maybe(zero_points(draw, sizes, x.dtype))
    return draw.node(x, scale, zero, output_dtype=named, **options)


@generates("DynamicQuantizeLinear")
def quantize_dynamically(draw):
    low, high = draw.choice([(-4, 4), (-4, -1), (1, 4), (0, 0), (-1e-3, 1e3)])
    return draw.node(draw.array(draw.shape(), np.float32, low, high), outputs=3, off_by=1)


def parameter_shapes(draw, a, b):
    """One for all, or one for each row of a and column of b."""
    rows = [a[-2:-1], (*a[:-1], 1)] if len(a) > 1 else []
    columns = [b[-1:], (*b[:-2], 1, b[-1])] if len(b) > 1 else []
    return draw.choice([(), (), (1,), *rows]), draw.choice([(), (1,), *columns])


@generates("MatMulInteger")
def integer_matmul(draw):
    shapes, dtypes = matmul_shapes(draw), (draw.dtype("T1"), draw.dtype("T2"))
    a, b = map(levels, [draw] * 2, shapes, dtypes)
    zeros = map(levels, [draw] * 2, parameter_shapes(draw, *shapes), dtypes)
    return draw.node(a, b, *map(draw.maybe, zeros))


@generates("QLinearMatMul")
def quantized_matmul(draw):
    shapes, inputs = matmul_shapes(draw), []
    for at, (shape, sizes) in enumerate(zip(shapes, parameter_shapes(draw, *shapes), strict=True)):
        dtype = draw.dtype(f"T{at + 1}")
        scale = draw.array(sizes, np.float32, 0.01, 0.1)
        inputs += [levels(draw, shape, dtype), scale, zero_points(draw, sizes, dtype)]
    scale = draw.array((), np.float32, 0.1, 2)
    return draw.node(*inputs, scale, zero_points(draw, (), draw.dtype("T3")), off_by=1)


def factors_of(node):
    return node.inputs[0], node.inputs[1 if node.operator == "MatMulInteger" else 3]


def exact_product(node):
    def real(x, zero, scale=1.0, by_row=False):
        zero = np.zeros(()) if zero is None else zero
        zero, scale = (p[:, None] if by_row and np.ndim(p) == 1 else p for p in (zero, scale))
        return (x.astype(float) - zero) * scale

    a, b = factors_of(node)
    scales = [1.0 if node[name] is None else node[name] for name in ("a_scale", "b_scale")]
    y = real(a[None] if a.ndim == 1 else a, node["a_zero_point"], scales[0], by_row=True)
    y = y @ real(b[:, None] if b.ndim == 1 else b, node["b_zero_point"], scales[1])
    y = y.reshape((a @ b).shape)
    if (zero := node["y_zero_point"]) is None:
        return [y.astype(np.int32)]
    y = np.rint(y / node["y_scale"]) + zero
    return [np.asarray(y.clip(np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max), zero.dtype)]


@departs("MatMulInteger", "QLinearMatMul", right=exact_product)
def product_of_unlike_bytes_or_of_nothing(node):
    """It may saturate sums of uint8 times int8 on x86, and divides by an empty operand's size."""
    a, b = factors_of(node)
    return a.dtype != b.dtype or 0 in (a.size, b.size)
