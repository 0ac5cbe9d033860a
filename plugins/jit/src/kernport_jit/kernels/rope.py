"""Rotary position embedding."""

import kernport as kp
from kernport_jit.kernel import Kernel
from kernport_jit.kernels.elementwise import dense_rows
from kernport_jit.language import Array, Span, Value, concatenate, fma, spans, transpose
from kernport_jit.runtime.batch import Batch


@Kernel
def rotate_row(row: Value, x: Array, cos: Array, sin: Array, interleaved: bool, out: Array) -> None:
    values, result, pairs = x.row(row), out.row(row), cos.shape[-1]
    cosines, sines = cos.row(row, like=x), sin.row(row, like=x)
    for span in spans(pairs):
        if interleaved:
            both = _doubled(span)
            first, second = values[both][0::2], values[both][1::2]
        else:
            first, second = values[span], (values + pairs)[span]
        c, s = cosines[span], sines[span]
        first, second = fma(first, c, -(second * s)), fma(second, c, first * s)
        if interleaved:
            result[both] = concatenate(transpose([first, second]))
        else:
            result[span], (result + pairs)[span] = first, second
    for span in spans(x.shape[-1] - 2 * pairs):
        (result + 2 * pairs)[span] = (values + 2 * pairs)[span]


def _doubled(span: Span) -> Span:
    """The values that make up a span of neighbouring pairs."""
    lanes = [lane // 2 for lane in range(2 * span.lanes)]
    return Span(2 * span.start, len(lanes), None if span.mask is None else span.mask.shuffle(lanes))


def rope(
    batch: Batch, x: kp.Array, cos: kp.Array, sin: kp.Array, interleaved: bool, out: kp.Array
) -> None:
    x, cos, sin = (dense_rows(batch, each) for each in (x, cos, sin))
    rows = x.size // x.shape[-1]
    batch.launch(rotate_row, rows, x.size * 0.25 + rows * 20, x, cos, sin, interleaved, out)
