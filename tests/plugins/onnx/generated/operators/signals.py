"""Recurrent layers, and spectra."""

from dataclasses import replace

import numpy as np

from tests.plugins.onnx.generated import by_onnxruntime, departs, generates

#: How many of alpha and beta each takes.
ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], 1),
    **dict.fromkeys(["Affine", "ScaledTanh", "HardSigmoid"], 2),
}


@generates("RNN", "GRU", "LSTM")
def recurrent(draw):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[draw.operator]
    direction, dtype = draw.choice([None, "forward", "reverse", "bidirectional"]), draw.dtype()
    sides, hidden = 1 + (direction == "bidirectional"), draw.choice([1, 2, 3, 17])
    steps, batch, width = draw.size(most=4), draw.size(most=3), draw.size(1)
    layout = draw.maybe(1, 0.3 * draw.has("layout"))

    def array(*shape):
        return draw.array(shape, dtype, -0.5, 0.5)

    def laid_out(x):
        return x.swapaxes(0, 1).copy() if layout else x

    inputs = [
        laid_out(array(steps, batch, width)),
        array(sides, gates * hidden, width),
        array(sides, gates * hidden, hidden),
        draw.maybe(array(sides, 2 * gates * hidden)),
        draw.maybe(draw.integers([batch], 0, steps, np.int32), 0.4),
        draw.maybe(laid_out(array(sides, batch, hidden))),
    ]
    options = {"linear_before_reset": draw.flag()} if draw.operator == "GRU" else {}
    if draw.operator == "LSTM":
        inputs += [draw.maybe(laid_out(array(sides, batch, hidden)))]
        inputs += [draw.maybe(array(sides, 3 * hidden))]
        options["input_forget"] = draw.maybe(1, 0.2)
    if draw.chance(0.4):
        names = options["activations"] = [
            draw.choice([*ACTIVATIONS]) for _ in range(sides * functions)
        ]
        for least, numbers in enumerate(["activation_alpha", "activation_beta"], 1):
            taken = [draw.uniform(0.2, 0.9) for name in names if ACTIVATIONS[name] >= least]
            options[numbers] = taken or None
    outputs = [draw.chance(0.8) for _ in range(2 + (draw.operator == "LSTM"))]
    return draw.node(
        *inputs,
        direction=direction,
        hidden_size=hidden,
        layout=layout,
        clip=draw.maybe(draw.uniform(0.1, 1), 0.3),
        outputs=outputs if any(outputs) else 1,
        slack=4,
        **options,
    )


@departs("GRU", "LSTM")
def empty_input(node):
    """It aborts, or leaves its outputs unwritten."""
    return node["X"].size == 0


def _time_first(node):
    inputs = [
        x.swapaxes(0, 1) if at in (0, 5, 6) and x is not None else x
        for at, x in enumerate(node.inputs)
    ]
    plain = replace(node, inputs=inputs, attributes=node.attributes | {"layout": 0})
    results = by_onnxruntime(plain)
    return results and [np.moveaxis(x, -2, 0) for x in results]


@departs("RNN", "GRU", "LSTM", right=_time_first)
def batch_first(node):
    """It refuses this layout."""
    return node["layout"]


@generates("DFT")
def fourier(draw):
    inverse, onesided = draw.flag(), draw.flag()
    parts = (2 if inverse else 1) if onesided else draw.integer(1, 2)
    shape = draw.shape(least_rank=1, most_rank=3, least=1, most=9)
    x = draw.array((*shape, parts), draw.dtype("T1"), -1, 1)
    axis = draw.maybe(draw.integer(0, x.ndim - 2) - x.ndim * draw.chance())
    length = draw.maybe(draw.integers((), 1, 20, draw.dtype("T2")), 0.5)
    slack = 1e4 if x.dtype == np.float64 else 10  # onnxruntime has some factors in float32.
    return draw.node(x, length, axis=axis, inverse=inverse, onesided=onesided, slack=slack)


def _axis(node):
    return node["axis"] if node["axis"] is not None else 1 if node.opset < 20 else -2


def _with_all_bins(node):
    x, bins = node["input"], node["dft_length"] // 2 + 1
    x = np.concatenate([x, *[np.zeros_like(x)] * bins], _axis(node)).take(range(bins), _axis(node))
    return by_onnxruntime(replace(node, inputs=[x, *node.inputs[1:]]))


@departs("DFT", right=_with_all_bins)
def other_bins(node):
    """For a real signal, it neither cuts the spectrum to its length nor fills it with zeros."""
    is_real = node["inverse"] and node["onesided"] and node["dft_length"] is not None
    return is_real and node["input"].shape[_axis(node)] != node["dft_length"] // 2 + 1


@departs("DFT")
def no_samples(node):
    """It takes a transform of length 0, which has no meaning."""
    is_halved = node["inverse"] and node["onesided"] and node["dft_length"] is None
    return is_halved and node["input"].shape[_axis(node)] == 1


def _by_numpy(node):
    x = node["input"].astype(float)
    axis, length = _axis(node) % x.ndim, node["dft_length"]
    signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
    name = "i" * bool(node["inverse"]) + "r" * bool(node["onesided"]) + "fft"
    y = getattr(np.fft, name)(signal, None if length is None else int(length), axis)
    parts = [y] if name == "irfft" else [y.real, y.imag]
    return [np.stack(parts, -1).astype(node["input"].dtype)]


@departs("DFT", right=_by_numpy)
def long_transform(node):
    """It loses digits on a long signal whose length is no power of two."""
    return node["dft_length"] is None and node["input"].shape[_axis(node)] > 32


@generates("STFT")
def spectra(draw):
    dtype, whole, parts = draw.dtype("T1"), draw.dtype("T2"), draw.choice([1, 1, 2])
    length = draw.size(1, 20)
    x = draw.array((draw.size(most=3), length + draw.size(most=30), parts), dtype, -1, 1)
    return draw.node(
        x,
        draw.integers((), 1, 9, whole),
        draw.maybe(draw.array([length], dtype, 0, 1)),
        draw.maybe(np.array(length, whole)),
        onesided=draw.flag() if parts == 1 else 0,
        slack=10,
    )


def _as_one_frame(node):
    length = np.array(node["signal"].shape[1], node["frame_step"].dtype)
    return by_onnxruntime(replace(node, inputs=[*node.inputs, None, length]))


@departs("STFT", right=_as_one_frame)
def no_frame_length(node):
    """It needs a window or a length, where the spec makes the whole signal one frame."""
    return len(node.inputs) == 2


@generates("HannWindow", "HammingWindow", "BlackmanWindow")
def window(draw):
    size = np.array(draw.size(most=40), draw.dtype("T1"))
    dtype = draw.choice([None, 1, 11])
    slack = 1e4 if dtype == 11 else 1  # The spec's function body computes in float32.
    return draw.node(size, periodic=draw.flag(), output_datatype=dtype, slack=slack)


@generates("MelWeightMatrix")
def mel_weights(draw):
    whole, rate = draw.dtype("T1"), draw.choice([8000, 16000, 44100])
    sizes = draw.size(1, 40), draw.choice([16, 51, 400, 512]), rate
    edges = draw.choice([0, 20, draw.uniform(0, 900)]), draw.choice([rate / 2, 3000, 3800])
    return draw.node(
        *(np.array(each, whole) for each in sizes),
        *(np.array(each, np.float32) for each in edges),
        output_datatype=draw.choice([None, 1, 11, 6]),
    )
