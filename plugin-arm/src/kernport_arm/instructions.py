"""The instructions that LLVM does not find by itself. Vectors wider than NEON's take SVE's form."""

from collections.abc import Iterator
from itertools import count

from kernport_jit.language import (
    Pointer,
    Span,
    Value,
    as_value,
    i16,
    intrinsic,
    pin,
    scalable_intrinsic,
)

#: The bytes in a NEON register, and in each segment of an SVE one.
SEGMENT = 16


def sdot(sums: Value, a: Value, b: Value) -> Value:
    """Add four products of signed bytes to each lane."""
    return _multiply_bytes("sdot", sums, a, b)


def smmla(sums: Value, a: Value, b: Value) -> Value:
    """In each segment, add `a @ b.T` to a 2 x 2 matrix. Both are 2 x 8 signed bytes."""
    return _multiply_bytes("smmla", sums, a, b)


def _multiply_bytes(name: str, sums: Value, a: Value, b: Value) -> Value:
    if sums.type.size > SEGMENT:
        return scalable_intrinsic(f"llvm.aarch64.sve.{name}", sums.type, sums, a, b)
    return intrinsic(f"llvm.aarch64.neon.{name}.v4i32.v16i8", sums.type, sums, a, b)


def smull(a: Value, b: Value) -> Value:
    """Multiply eight signed bytes into 16 bits. Added to a sum, it becomes smlal."""
    return intrinsic("llvm.aarch64.neon.smull.v8i16", i16.times(8), a, b)


def sadalp(sums: Value, x: Value) -> Value:
    """Add neighbouring 16-bit lanes to 32-bit sums, here and now, which frees their register."""
    return pin(sums + intrinsic("llvm.aarch64.neon.saddlp.v4i32.v8i16", sums.type, x))


def in_each_segment(x: Value, segments: int) -> Value:
    if segments == 1:
        return x
    name = "llvm.aarch64.sve.dupq.lane"
    return scalable_intrinsic(name, x.type.times(x.lanes * segments), x, as_value(0))


def broadcasts(words: Pointer, lanes: int) -> Iterator[Value]:
    """Each word in turn, in so many lanes.

    SVE broadcasts as it loads. NEON loads a register of words, as sdot and fmla pick one for free.
    """
    at_once = 1 if words.element.size * lanes > SEGMENT else SEGMENT // words.element.size
    for start in count(step=at_once):
        loaded = words[Span(start, at_once)]
        yield from (loaded.shuffle([lane] * lanes) for lane in range(at_once))
