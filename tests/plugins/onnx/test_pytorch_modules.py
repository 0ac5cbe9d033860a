"""Small PyTorch modules, exported by TorchScript and by dynamo, against PyTorch itself."""

import io
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest

from kernport_onnx import InferenceSession

torch = pytest.importorskip("torch")
nn, f = torch.nn, torch.nn.functional

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

#: The shape that is exported, and another for the same session. Axes that differ are dynamic.
SEQUENCES = (2, 5, 8), (3, 7, 8)
SIGNALS = (2, 4, 19), (3, 4, 26)
IMAGES = (2, 4, 9, 12), (3, 4, 14, 10)
BATCHES = (2, 4, 9, 12), (1, 4, 9, 12)
VOLUMES = (2, 4, 5, 6, 7), (3, 4, 6, 5, 8)


class Case(NamedTuple):
    shapes: tuple
    #: Layers and functions, each of which makes outputs from the one input.
    parts: list[Any]
    #: The exporters that can export them.
    exporters: tuple = ("script", "dynamo")


class Parts(nn.Module):
    """One export serves many parts, since dynamo takes a second for each."""

    def __init__(self, parts):
        super().__init__()
        self.parts = parts
        held = (getattr(part, "args", [part]) for part in parts)
        self.layers = nn.ModuleList(x for each in held for x in each if isinstance(x, nn.Module))

    def forward(self, x):
        return tuple(torch.utils._pytree.tree_leaves([part(x) for part in self.parts]))


def resized(**options):
    return partial(f.interpolate, **options)


def warped(**options):
    return lambda x: f.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), **options)


def attend(layer, x):
    return layer(x, x, x, key_padding_mask=x[..., 0] > x[..., 0].mean(1, keepdim=True))


def embed(layer, x):
    return layer(x.argmax(-1))


def assigned(x):
    x = x.clone()
    x[:, 1:3] = 7
    x[..., -1] += x[..., 0]
    return x


def cases():
    torch.manual_seed(0)
    return {
        "activations": Case(
            SEQUENCES,
            [
                *(nn.ReLU6(), nn.ELU(0.7), nn.CELU(0.5), nn.SELU(), nn.GELU(), nn.GELU("tanh")),
                *(nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(), nn.Hardtanh(-0.3, 0.8)),
                *(nn.Softplus(2), nn.Softsign(), nn.LogSigmoid(), nn.Tanhshrink(), nn.PReLU()),
                *(nn.Softshrink(), nn.Hardshrink(), nn.GLU(), nn.Softmin(1), nn.LogSoftmax(0)),
            ],
        ),
        "arithmetic": Case(
            SEQUENCES,
            [
                lambda x: (
                    x % 0.7,
                    torch.fmod(x, -0.7),
                    x.div(0.3, rounding_mode="floor"),
                    x.round(),
                    x.sign(),
                    x.ceil(),
                ),
                lambda x: (x.abs() ** x, 2**x, x.abs().rsqrt(), x.abs().log1p(), x.erf(), x.atan()),
                lambda x: (torch.atan2(x, x.flip(2)), x.clamp(max=x.mean()), x.lerp(x * x, 0.3)),
                lambda x: (
                    n := (x * 9).long(),
                    n.div(4, rounding_mode="floor"),
                    n % -3,
                    n.div(4, rounding_mode="trunc"),
                ),
                lambda x: ((x > 0) ^ (x < 1), (x > 0).any(1), (x > -2).all(), (x > 0).sum(1)),
                lambda x: (x.log().nan_to_num(3), x.log().isnan(), x.half().float(), x / x.size(1)),
            ],
        ),
        "reductions": Case(
            SEQUENCES,
            [
                lambda x: (x.sum(), x.mean((0, 2)), x.prod(1), x.amax((1, 2)), *x.min(1)),
                lambda x: (x.var(1), x.std((0, 1), unbiased=False), x.logsumexp(1), x.cumsum(1)),
                lambda x: (x.norm(dim=1), x.norm(1, 2), x.norm(3, 0), x.argmin(), x.argmax(1)),
                lambda x: (*x.topk(3, 1), *x.topk(2, largest=False), *x.sort(1, descending=True)),
                lambda x: (f.cosine_similarity(x, x + 1), f.normalize(x, dim=1), f.mse_loss(x, -x)),
                lambda x: f.cross_entropy(x.transpose(-1, -2), x.argmin(2), ignore_index=3),
            ],
        ),
        "indexing": Case(
            SEQUENCES,
            [
                lambda x: (
                    x[:, -1],
                    x[1:, ::2, -3:],
                    x[:, [0, 3, 1]],
                    x[:, None, :-1],
                    x.flip(0, 1),
                ),
                lambda x: (x[x > 0.5], x.relu().nonzero(), x.masked_fill(x < 0, -9), x.roll(2, 1)),
                lambda x: (x.gather(1, x.argsort(1)), x.scatter(2, x.argsort(2), x), assigned(x)),
                lambda x: x[torch.arange(x.size(0)), x[..., 0].argmax(1)],
                lambda x: torch.zeros_like(x).scatter_add(2, (x > 0).long(), x),
                lambda x: (x.tril(-1), x.triu(2), f.one_hot(x.argmax(2), 8)),
                partial(embed, nn.Embedding(8, 3)),
            ],
        ),
        "shapes": Case(
            SEQUENCES,
            [
                lambda x: (*x.chunk(3, 2), *x.split([3, 5], 2), *x[:, :2].unbind(1), x.flatten(1)),
                lambda x: (x.repeat(2, 1, 2), x[:, :1].expand_as(x), x.repeat_interleave(2, 2)),
                lambda x: (
                    torch.stack([x, -x], 2),
                    torch.cat([x, x[:, :0], x], 1),
                    x.permute(2, 0, 1),
                ),
                lambda x: (
                    x.view(x.size(0), -1, 2, 4),
                    x[:, : x.size(1) // 2],
                    x.new_ones(x.shape[:2]),
                ),
                lambda x: (f.pad(x, (1, -2, 0, 3), value=2), f.pad(x, (3, 1), "reflect")),
                lambda x: (f.pad(x, (2, 2), "replicate"), f.pad(x, (1, 3), "circular")),
                lambda x: (
                    x @ x.transpose(-1, -2),
                    torch.einsum("bti,bsi->bts", x, x),
                    torch.einsum("bti->ib", x),
                ),
            ],
        ),
        "attention": Case(
            SEQUENCES,
            [
                nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True, norm_first=True),
                partial(attend, nn.MultiheadAttention(8, 2, batch_first=True)),
            ],
            ("dynamo",),
        ),
        "scaled attention": Case(
            SEQUENCES,
            [
                lambda x: f.scaled_dot_product_attention(y := x[:, None], y, y, is_causal=True),
                lambda x: f.scaled_dot_product_attention(
                    y := x[:, None], y, y, y @ y.transpose(-1, -2) > 0
                ),
                nn.Sequential(
                    nn.Linear(8, 6), nn.LayerNorm(6), nn.Dropout(), nn.Linear(6, 1, False)
                ),
            ],
        ),
        "recurrent": Case(
            ((5, 2, 8), (5, 3, 8)),
            [
                nn.LSTM(8, 3, 2, bidirectional=True),
                nn.GRU(8, 3, 2, bias=False),
                nn.RNN(8, 3, nonlinearity="relu", bidirectional=True),
            ],
        ),
        "recurrent for any length": Case(
            SEQUENCES,
            [nn.LSTM(8, 3, batch_first=True), nn.GRU(8, 3, batch_first=True, bidirectional=True)],
            ("script",),
        ),
        "signals": Case(
            SIGNALS,
            [
                nn.Conv1d(4, 6, 3, 2, 2, 3, 2),
                nn.Conv1d(4, 4, 4, padding="same", groups=4),
                nn.ConvTranspose1d(4, 6, 4, 3, 2, 1, 2, dilation=2),
                nn.AvgPool1d(4, 3, 2, ceil_mode=True),
                *(nn.BatchNorm1d(4), nn.InstanceNorm1d(4, affine=True), nn.LPPool1d(2, 3)),
                *(resized(scale_factor=1 / 3), resized(size=7, mode="linear", align_corners=True)),
            ],
        ),
        "spectra": Case(
            SIGNALS,
            [
                lambda x: torch.view_as_real(torch.fft.fft(x, 16)),
                lambda x: torch.fft.irfft(torch.fft.rfft(x, 12) * 2),
                lambda x: torch.stft(
                    x[:, 0], 8, 3, window=torch.hann_window(8), return_complex=True
                ).abs(),
            ],
            ("dynamo",),
        ),
        "convolutions": Case(
            IMAGES,
            [
                nn.Sequential(nn.Conv2d(4, 17, 3, padding=1), nn.BatchNorm2d(17), nn.ReLU()),
                nn.Conv2d(4, 8, (1, 3), (2, 1), (0, 2), 2, 4, padding_mode="reflect"),
                nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2),
                nn.ConvTranspose2d(4, 2, (1, 2), 3, (0, 3), bias=False),
                *(
                    nn.GroupNorm(2, 4),
                    nn.InstanceNorm2d(4),
                    nn.PixelShuffle(2),
                    nn.Unfold(3, 2, 1, 2),
                ),
            ],
        ),
        "pooling": Case(
            IMAGES,
            [
                nn.MaxPool2d(3, 2, 1, 2, ceil_mode=True),
                nn.MaxPool2d((2, 3), return_indices=True),
                nn.AvgPool2d(3, 2, 1, ceil_mode=True),
                nn.AvgPool2d(3, 2, 1, count_include_pad=False),
                *(nn.AdaptiveAvgPool2d(1), nn.LPPool2d(2, 2)),
            ],
        ),
        "fixed images": Case(
            BATCHES,
            [
                lambda x: f.grid_sample(x, f.affine_grid(x[:, 0, :2, :3], x.shape)),
                lambda x: f.max_pool1d(x[:, 0], 3, 2, 1, ceil_mode=True),
                *(
                    nn.AdaptiveAvgPool2d((3, 4)),
                    nn.LocalResponseNorm(3, 0.5),
                    nn.LayerNorm([9, 12]),
                ),
                *(
                    nn.PixelUnshuffle(3),
                    lambda x: f.fold(f.unfold(x, 3, 1, 1, 2), (9, 12), 3, 1, 1, 2),
                ),
            ],
        ),
        "resizing": Case(
            IMAGES,
            [
                *(resized(scale_factor=each) for each in (2, 1 / 3, 0.7, (1.5, 0.5))),
                *(resized(size=(6, 17), mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
                resized(scale_factor=1.7, mode="bilinear"),
                resized(scale_factor=0.75, mode="bicubic", align_corners=True),
                resized(scale_factor=0.6, mode="bilinear", recompute_scale_factor=True),
                lambda x: f.interpolate(x[..., ::2, ::3], x.shape[2:], mode="bilinear"),
            ],
        ),
        "sampling": Case(
            IMAGES,
            [
                warped(),
                warped(mode="bicubic", padding_mode="border"),
                warped(mode="bicubic", padding_mode="reflection", align_corners=True),
                warped(mode="nearest", padding_mode="reflection"),
            ],
        ),
        "newer layers": Case(
            BATCHES,
            [
                nn.RMSNorm(12, 1e-3),
                lambda x: f.max_unpool2d(*f.max_pool2d(x, 3, return_indices=True), 3),
                lambda x: (x.unfold(3, 4, 3), x.diagonal(1, 2, 3), x.expm1(), x.sinh()),
            ],
            ("dynamo",),
        ),
        "volumes": Case(
            VOLUMES,
            [
                nn.Conv3d(4, 6, (2, 3, 2), (2, 1, 1), 1, (1, 1, 2), 2),
                nn.ConvTranspose3d(4, 6, 2, (2, 1, 3), (1, 0, 0), groups=2),
                *(nn.MaxPool3d(2, 2, 1), nn.AvgPool3d(3, 2, 1), nn.BatchNorm3d(4)),
                resized(scale_factor=1.5, mode="trilinear"),
                lambda x: f.grid_sample(x, x[:, :3].permute(0, 2, 3, 4, 1)),
            ],
        ),
    }


CASES = cases()


def exported(module, x, dynamic, exporter):
    if exporter == "dynamo":
        axes = dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)
        program = torch.onnx.export(module, (x,), dynamic_shapes=[axes], verbose=False)
        return program.model_proto
    file, axes = io.BytesIO(), {"x": dynamic}
    torch.onnx.export(module, (x,), file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "exporter"), [(name, each) for name, case in CASES.items() for each in case.exporters]
)
def test_a_module_agrees_with_pytorch(name, exporter):
    torch.manual_seed(0)
    shapes, parts, _ = CASES[name]
    module, inputs = Parts(parts).eval(), [*map(torch.randn, shapes)]
    for statistic in (x for key, x in module.named_buffers() if "running" in key):
        statistic.uniform_(0.5, 2)
    dynamic = np.flatnonzero(np.not_equal(*shapes)).tolist()
    session = InferenceSession(exported(module, inputs[0], dynamic, exporter))
    for x in inputs:
        results = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        for at, (found, wanted) in enumerate(zip(results, module(x), strict=True)):
            label = f"output {at} for {[*x.shape]}"
            np.testing.assert_allclose(
                found, wanted.detach().numpy(), 1e-4, 2e-5, err_msg=label, strict=True
            )
