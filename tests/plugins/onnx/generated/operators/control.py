"""Branches, loops, sequences and optionals."""

from dataclasses import replace

import numpy as np
from onnx import helper, parser

from tests.plugins.onnx.generated import departs, generates
from tests.plugins.onnx.generated.comparison import assert_same, by_onnxruntime
from tests.plugins.onnx.generated.models import Typed, type_of
from tests.plugins.onnx.generated.operators.reshaping import anything, with_size
from tests.plugins.onnx.generated.schemas import code_of

#: Each makes OUT from IN and `outer`, which have one shape.
STEPS = [
    "OUT = Identity(IN)",
    "OUT = Identity(outer)",
    "OUT = Add(IN, outer)",
    "OUT = Sub(outer, IN)",
    "OUT = Atan(IN)",
    "OUT_turned = Transpose(IN)  OUT = Transpose(OUT_turned)",
    "OUT_sum = ReduceMean(IN)  OUT_wide = Sub(outer, OUT_sum)  OUT = Tanh(OUT_wide)",
]
#: These change the shape, of something that has an axis.
RESHAPING = [
    "OUT = Concat<axis = 0>(IN, outer)",
    "OUT_kept = Constant<value = bool[1] {1}>()  OUT = Compress<axis = 0>(IN, OUT_kept)",
]


def step(draw, source, target, steps=STEPS):
    return draw.choice(steps).replace("IN", source).replace("OUT", target)


def graph(inputs, outputs, *nodes):
    return parser.parse_graph(f"body ({inputs}) => ({outputs}) {{ {'  '.join(nodes)} }}")


@generates("If")
def branch(draw):
    shape, count = draw.shape(), draw.integer(1, 2)
    steps = STEPS + RESHAPING * (bool(shape) and draw.opset >= 11)

    def side(name):
        names = [f"{name}{at}" for at in range(count)]
        outputs = ", ".join(f"float[] {each}" for each in names)
        return graph("", outputs, *(step(draw, "other", each, steps) for each in names))

    condition = draw.array(draw.choice([(), (1,), (1, 1)]), bool)
    node = draw.node(condition, then_branch=side("a"), else_branch=side("b"), outputs=count)
    return replace(node, captures={"outer": draw.array(shape), "other": draw.array(shape)})


def same_turns(found, wanted):
    """After no turns, onnxruntime gives 0 for each size that it has not inferred, or no axis."""
    if wanted[1:] and not len(wanted[1]):
        sizes = zip(found[1].shape[1:], wanted[1].shape[1:], strict=False)
        assert all(theirs in (0, ours) for ours, theirs in sizes)
        wanted = [wanted[0], wanted[1].reshape(0, *found[1].shape[1:])]
    assert_same(found, wanted, slack=20)


@generates("Loop")
def loop(draw):
    shape, single = draw.shape(most_rank=3), draw.choice([(), (), (1,)])
    count = draw.maybe(draw.array(single, np.int64, -1, draw.choice([3, 3, 40])))
    going = draw.array(single, bool) if count is None or draw.chance() else None
    stops = count is None or (going is not None and draw.chance())
    grows = bool(shape) and draw.chance(0.3)
    seen = draw.choice(
        [None, step(draw, "outer" if grows else "now", "seen"), "seen = Cast<to = 1>(i)"]
    )
    body = graph(
        "int64 i, bool going, float[] now",
        "bool more, float[] next" + ", float[] seen" * bool(seen),
        "turn = Cast<to = 1>(i)  more = Less(turn, limit)" if stops else "more = Identity(going)",
        step(draw, "now", "next", RESHAPING if grows else STEPS),
        seen or "",
    )
    node = draw.node(
        count, going, draw.array(shape), body=body, outputs=1 + bool(seen), compare=same_turns
    )
    captures = {"outer": draw.array(shape)} | (
        {"limit": draw.array((), "f", 0, 5)} if stops else {}
    )
    return replace(node, captures=captures)


@generates("Scan")
def scan(draw):
    """onnxruntime divides by zero if a scanned tensor is empty."""
    shape, length, count = draw.shape(most_rank=2, least=1), draw.size(1, 6), draw.integer(1, 2)
    has_state, axes = draw.chance(0.8), [draw.axis(len(shape) + 1) for _ in range(count)]
    scanned = [np.moveaxis(draw.array((length, *shape)), 0, axis).copy() for axis in axes]
    items = [f"item{at}" for at in range(count)]
    body = graph(
        ", ".join(f"float[] {name}" for name in ["now"] * has_state + items),
        "float[] next, " * has_state + "float[] seen",
        f"sum = Sum({', '.join(['now'] * has_state + items)})",
        step(draw, "sum", "next") * has_state,
        step(draw, "sum", "seen"),
    )
    node = draw.node(
        *[draw.array(shape)] * has_state,
        *scanned,
        body=body,
        num_scan_inputs=count,
        scan_input_directions=draw.maybe([draw.integer(0, 1) for _ in axes]),
        scan_input_axes=axes if any(axes) else None,
        scan_output_directions=draw.maybe([draw.integer(0, 1)]),
        scan_output_axes=draw.maybe([draw.axis(len(shape) + 1)]),
        outputs=1 + has_state,
        slack=5,
    )
    return replace(node, captures={"outer": draw.array(shape)})


def sequence(draw, least=0, dtype=None, shape=None):
    """`shape` gives each item's."""
    dtype, shape = dtype or draw.dtype("S"), shape or draw.shape
    items = [draw.array(shape(), dtype) for _ in range(4)]
    return Typed(items[: draw.size(least, 4)], type_of(items)), dtype


def position(draw, items, beyond=0):
    return draw.integers((), -len(items.value), len(items.value) - 1 + beyond, draw.dtype("I"))


@generates("SequenceEmpty")
def empty(draw):
    return draw.node(dtype=draw.maybe(code_of(draw.dtype("S"))))


@generates("SequenceConstruct")
def construct(draw):
    dtype = draw.dtype()
    return draw.node(*(draw.array(draw.shape(), dtype) for _ in range(draw.integer(1, 3))))


@generates("SequenceLength")
def length(draw):
    return draw.node(sequence(draw)[0])


@generates("SequenceAt", "SequenceErase")
def item(draw):
    items, _ = sequence(draw, 1)
    at = position(draw, items)
    return draw.node(items, at if draw.operator == "SequenceAt" else draw.maybe(at))


@generates("SequenceInsert")
def insert(draw):
    items, dtype = sequence(draw)
    return draw.node(items, draw.array(draw.shape(), dtype), draw.maybe(position(draw, items, 1)))


@generates("ConcatFromSequence")
def join(draw):
    shape, new_axis = draw.shape(), draw.flag()
    axis = draw.axis(len(shape) + bool(new_axis))
    items, _ = sequence(
        draw,
        1,
        shape=lambda: with_size(shape, axis, draw.size()) if shape and not new_axis else shape,
    )
    return draw.node(items, axis=axis, new_axis=new_axis)


@generates("SplitToSequence")
def split_up(draw):
    x = anything(draw, least_rank=1)
    axis = draw.maybe(draw.axis(x.ndim))
    total, dtype = x.shape[axis or 0], draw.dtype("I")
    parts = np.diff([0, *np.sort(draw.integers(draw.integer(0, 3), 0, total)), total])
    split = draw.choice([None, np.array(draw.size(1), dtype), parts.astype(dtype)])
    return draw.node(x, split, axis=axis, keepdims=draw.flag())


@departs(
    "SplitToSequence",
    right=lambda node: by_onnxruntime(replace(node, attributes=node.attributes | {"keepdims": 1})),
)
def split_without_keeping_dims(node):
    """It heeds `keepdims` with a `split` of 1, where the spec ignores it with any."""
    return node["keepdims"] == 0 and node["split"] is not None


@generates("SequenceMap")
def map_items(draw):
    shape = draw.shape()
    items, _ = sequence(draw, dtype=np.dtype("f"), shape=lambda: shape)
    other = draw.choice([items, draw.array(shape)])
    nodes = "sum = Add(a, b)", step(draw, "sum", "c"), "d = Shape(a)"
    body = graph("float[] a, float[] b", "float[] c, int64[] d", *nodes)
    node = draw.node(items, other, body=body, outputs=2)
    return replace(node, captures={"outer": draw.array(shape)})


def element(draw):
    dtype = draw.choice([np.dtype(each) for each in (np.float32, np.int64, bool, object)])
    if draw.chance():
        return sequence(draw, 1, dtype)[0]
    return Typed(
        draw.array(draw.shape(), dtype), helper.make_tensor_type_proto(code_of(dtype), None)
    )


@generates("Optional")
def optional(draw):
    x = element(draw)
    return draw.node(x) if draw.chance() else draw.node(type=x.type)


@generates("OptionalHasElement", "OptionalGetElement")
def unwrap(draw):
    x, may_lack = element(draw), draw.operator == "OptionalHasElement"
    if draw.opset >= 18 and draw.chance(0.3):
        return draw.node(draw.maybe(x) if may_lack else x)
    value = None if draw.varying(1).random() < 0.5 and may_lack else x.value
    return draw.node(Typed(value, helper.make_optional_type_proto(x.type)))
