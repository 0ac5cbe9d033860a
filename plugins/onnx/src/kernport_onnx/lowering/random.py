"""Operators that draw random numbers. A seed starts a stream, which goes on from run to run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import kernport as kp
from kernport import Array
from kernport_graph import Tensor, host_call
from kernport_onnx.lowering.arrays import as_type, constant, full
from kernport_onnx.lowering.registry import lowers
from kernport_onnx.messages import dtype_of, pb
from kernport_onnx.nodes import Node


def _drawn(
    node: Node, draw: Callable[..., Any], shape: Sequence[int], dtype: Any, *inputs: Array
) -> Array:
    """`draw(generator, shape, *inputs)` in each run."""
    if _drawn not in node.prepared:
        seed = node.attributes.get("seed")
        if isinstance(seed, float):
            seed = int(np.float32(seed).view(np.uint32))
        # ONNX's own cases of Dropout expect this generator's first mask.
        node.prepared[_drawn] = np.random.RandomState(seed and seed % (1 << 32))

    def sample(*arguments: Any) -> Any:
        return np.asarray(draw(node.prepared[_drawn], *arguments)).astype(dtype)

    return host_call(sample, tuple(shape), *inputs, name=node.operator, returns=(shape, dtype))


def _form(like: Array | None, shape: Sequence[int], dtype: int) -> tuple[Sequence[int], Any]:
    if like is None:
        return shape, dtype_of(dtype or pb.TensorProto.FLOAT)
    return like.shape, dtype_of(dtype) if dtype else like.dtype


@lowers("RandomNormal", "RandomNormalLike", takes="anything")
def normal(
    like: Array | None = None,
    *,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
    node: Node,
) -> Array:
    return _drawn(node, lambda rng, size: rng.normal(mean, scale, size), *_form(like, shape, dtype))


@lowers("RandomUniform", "RandomUniformLike", takes="anything")
def uniform(
    like: Array | None = None,
    *,
    dtype: int = 0,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
    node: Node,
) -> Array:
    return _drawn(node, lambda rng, size: rng.uniform(low, high, size), *_form(like, shape, dtype))


@lowers("Bernoulli")
def bernoulli(chances: Array, *, dtype: int = 0, seed: float | None = None, node: Node) -> Array:
    return _drawn(
        node, lambda rng, size, p: rng.random(size) < p, *_form(chances, (), dtype), chances
    )


@lowers("Dropout")
def dropout(
    x: Array, ratio: Any = None, training_mode: Any = None, *, seed: int = 0, node: Node
) -> tuple[Array, ...]:
    if isinstance(training_mode, Tensor) or training_mode:
        ratio = constant(0.5, x.dtype) if ratio is None else ratio.reshape(())
        ratio = kp.where(training_mode.reshape(()), ratio, 0)
        kept = _drawn(node, lambda rng, size, p: rng.random(size) >= p, x.shape, bool, ratio)
        return as_type(kp.divide(kp.multiply(x, kept), kp.subtract(1, ratio)), x.dtype), kept
    if len(node.outputs) == 1:
        return (x,)
    return x, full(x.shape, 1, bool if (node.file.opset or 0) >= 10 else x.dtype)


@lowers("Multinomial")
def multinomial(
    logits: Array,
    *,
    dtype: int = pb.TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
    node: Node,
) -> Array:
    def draw(rng: np.random.RandomState, size: tuple[int, int], logits: Array) -> Any:
        weights = np.exp(logits.astype(float) - logits.max(1, keepdims=True).astype(float))
        return np.reshape([rng.choice(len(x), sample_size, p=x / x.sum()) for x in weights], size)

    return _drawn(node, draw, (logits.shape[0], sample_size), dtype_of(dtype), logits)
