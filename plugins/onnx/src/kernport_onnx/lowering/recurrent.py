"""RNN, GRU and LSTM. The reference would ignore their lengths, clipping and activations."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import kernport as kp
from kernport import Array
from kernport.errors import unknown
from kernport_graph import TensorList, as_tensor, host_call, while_loop
from kernport_onnx.lowering.arrays import as_type, constant, full, stack, take
from kernport_onnx.lowering.registry import LOWERINGS, lowers
from kernport_onnx.nodes import Node

Activation: TypeAlias = Callable[[Array], Array]


def _affine(x: Array, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return kp.add(kp.multiply(x, alpha), beta)


def _scaled_tanh(x: Array, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return kp.multiply(kp.tanh(kp.multiply(x, beta)), alpha)


def _thresholded(x: Array, alpha: float = 1.0) -> Array:
    return kp.where(kp.greater(x, alpha), x, 0)


#: The activations that have no lowering as operators.
_OWN_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "Affine": _affine,
    "ScaledTanh": _scaled_tanh,
    "ThresholdedRelu": _thresholded,
}
#: How many of alpha and beta each takes.
_NUMBERS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], 1),
    **dict.fromkeys(["Affine", "ScaledTanh", "HardSigmoid"], 2),
}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Cell(NamedTuple):
    """One direction's step: from the input's share of the gates and the states, to new states."""

    weight: Array
    bias: Array
    peepholes: Array | None
    activations: Sequence[Activation]
    clip: Activation
    linear_before_reset: int
    input_forget: int

    def rnn(self, x: Array, h: Array) -> list[Array]:
        return [self._gate(0, kp.add(x, self._recurrent(h)))]

    def gru(self, x: Array, h: Array) -> list[Array]:
        gates, last = slice(2 * h.shape[1]), slice(2 * h.shape[1], None)
        update, reset = _parts(self._gate(0, kp.add(x[:, gates], self._recurrent(h, gates))), 2)
        if self.linear_before_reset:
            past = kp.multiply(reset, self._recurrent(h, last))
        else:
            past = self._recurrent(kp.multiply(reset, h), last)
        new = self._gate(1, kp.add(x[:, last], past))
        return [kp.add(new, kp.multiply(update, kp.subtract(h, new)))]

    def lstm(self, x: Array, h: Array, c: Array) -> list[Array]:
        *gates, new = _parts(kp.add(x, self._recurrent(h)), 4)

        def opening(at: int, c: Array) -> Array:
            if self.peepholes is None:
                return self._gate(0, gates[at])
            return self._gate(0, kp.add(gates[at], kp.multiply(_parts(self.peepholes, 3)[at], c)))

        taken = opening(0, c)
        kept = kp.subtract(1, taken) if self.input_forget else opening(2, c)
        c = kp.add(kp.multiply(kept, c), kp.multiply(taken, self._gate(1, new)))
        return [kp.multiply(opening(1, c), self.activations[2](c)), c]

    def _recurrent(self, h: Array, rows: slice = slice(None)) -> Array:
        return kp.add(kp.gemm(h, self.weight[rows].T), self.bias[rows])

    def _gate(self, activation: int, x: Array) -> Array:
        return self.activations[activation](self.clip(x))


@lowers(*_USUAL)
def recur(
    x: Array,
    weights: Array,
    recurrent_weights: Array,
    biases: Array | None = None,
    lengths: Array | None = None,
    first_h: Array | None = None,
    first_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    node: Node,
) -> tuple[Array, ...]:
    firsts = [first_h, first_c][: 1 + (node.operator == "LSTM")]
    if layout:
        x, *firsts = (None if each is None else each.swapaxes(0, 1) for each in (x, *firsts))
    usual, alphas, betas = _USUAL[node.operator], iter(activation_alpha), iter(activation_beta)
    functions = [_activation(name, alphas, betas) for name in activations or usual * 2]
    zeros = full((x.shape[1], recurrent_weights.shape[2]), 0, x.dtype)
    directions = []
    for at, backwards in enumerate(_BACKWARDS[direction]):
        both = full([2 * weights.shape[1]], 0, x.dtype) if biases is None else biases[at]
        bias, recurrent_bias = _parts(both, 2)
        cell = _Cell(
            recurrent_weights[at],
            recurrent_bias,
            None if peepholes is None else peepholes[at],
            functions[at * len(usual) :],
            lambda x: x if clip is None else kp.clamp(x, -clip, clip),
            linear_before_reset,
            input_forget,
        )
        shares = kp.add(kp.gemm(x, weights[at].T), bias)
        states = [zeros if each is None else each[at] for each in firsts]
        if x.shape[0] == 0:  # As for a sequence whose length is 0.
            states = [zeros] * len(states)
        step = getattr(cell, node.operator.lower())
        directions.append(_sweep(step, shares, states, lengths, backwards))
    y, *finals = (stack(each, -3) for each in zip(*directions, strict=True))
    if layout:
        return y.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in finals)
    return y, *finals


def _sweep(
    step: Callable[..., list[Array]],
    shares: Array,
    states: list[Array],
    lengths: Array | None,
    backwards: bool,
) -> list[Array]:
    """Each step's output, and the last states. A sequence gives zeros past its length."""
    count, dtype, zero = shares.shape[0], shares.dtype, constant(0, shares.dtype)

    def advanced(turn: Array, states: list[Array], outputs: TensorList) -> tuple[Any, ...]:
        time = kp.subtract(as_tensor(count - 1), turn) if backwards else turn
        output, *_ = new = [as_type(x, dtype) for x in step(take(shares, time, 0), *states)]
        if lengths is not None:
            lasts = kp.less(time, lengths)[:, None]
            output = kp.where(lasts, output, zero)
            new = [kp.where(lasts, *pair) for pair in zip(new, states, strict=True)]
        outputs.append(output)
        return kp.add(turn, 1), new, outputs

    _, finals, outputs = while_loop(
        lambda state: kp.less(state[0], as_tensor(count)),
        lambda state: advanced(*state),
        (constant(0, np.int64), states, TensorList()),
    )
    shape = count, *states[0].shape
    y = host_call(_stacked, outputs, shape, dtype, name="stack", returns=(shape, dtype))
    if lengths is not None:
        finals = [kp.where(kp.greater(lengths, 0)[:, None], each, zero) for each in finals]
    return [y[::-1] if backwards else y, *finals]


def _stacked(outputs: TensorList, shape: tuple[int, ...], dtype: Any) -> Array:
    return outputs.stack() if len(outputs) else np.empty(shape, dtype)


def _parts(x: Array, count: int) -> list[Array]:
    size = x.shape[-1] // count
    return [x[..., at * size : (at + 1) * size] for at in range(count)]


def _activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Activation:
    """The lists of numbers have an entry only for the functions that take one."""
    if (known := {each.lower(): each for each in _NUMBERS}.get(name.lower())) is None:
        raise kp.Unsupported(unknown("activation", name, _NUMBERS))
    sources = [("alpha", alphas), ("beta", betas)][: _NUMBERS[known]]
    numbers = {key: x for key, source in sources if (x := next(source, None)) is not None}
    return partial(_OWN_ACTIVATIONS.get(known) or LOWERINGS[known].function, **numbers)
