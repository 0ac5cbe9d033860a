"""The conformance suite's references are ours, so these tie them to someone else's."""

import numpy as np
import pytest

import kernport as kp
from kernport.arguments import as_array
from tests.helpers import backend_names, nmse, normal

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", backend_names())
def test_operations_mean_what_pytorch_means(name):
    import torch
    from torch.nn import functional as f
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    def theirs(function, *arrays, **options):
        return function(*(torch.from_numpy(x).double() for x in arrays), **options)

    x, y, weight = normal(7, 100), normal(7, 100, seed=1), normal(100)
    q, k, v = normal(2, 6, 40, 32), normal(2, 2, 40, 32), normal(2, 2, 40, 32, seed=1)
    mask, cos, sin = normal(40, 40) > 0, normal(40, 16), normal(40, 16, seed=1)
    attend = f.scaled_dot_product_attention
    with kp.using(name):
        pairs = [
            (kp.softmax(x, 0), theirs(f.softmax, x, dim=0)),
            (kp.swiglu(x, y), theirs(f.silu, x).numpy() * y),
            (kp.linear(x, y), theirs(f.linear, x, y)),
            (kp.rms_norm(x, weight), theirs(lambda x, w: f.rms_norm(x, [100], w, 1e-5), x, weight)),
            (kp.attention(q, k, v), theirs(attend, q, k, v, enable_gqa=True)),
            (kp.attention(q, k, v, True), theirs(attend, q, k, v, is_causal=True, enable_gqa=True)),
            (
                kp.attention(q, k, v, mask=mask),
                theirs(attend, q, k, v, attn_mask=torch.from_numpy(mask), enable_gqa=True),
            ),
            (
                kp.rope(q, cos, sin),
                theirs(apply_rotary_pos_emb, q, k, np.tile(cos, 2)[None], np.tile(sin, 2)[None])[0],
            ),
        ]
        image, filters, window = (
            normal(2, 6, 11, 14),
            normal(4, 3, 3, 2),
            ((2, 1), (1, 0), (1, 2), 2),
        )
        pairs += [
            (
                kp.conv2d(image, filters, None, *window),
                theirs(lambda *xs: f.conv2d(*xs, None, *window), image, filters),
            ),
            (
                kp.max_pool2d(image, 3, 2, 1),
                theirs(f.max_pool2d, image, kernel_size=3, stride=2, padding=1),
            ),
            (
                kp.avg_pool2d(image, 3, 2, 1, False),
                theirs(lambda x: f.avg_pool2d(x, 3, 2, 1, False, False), image),
            ),
            (
                kp.layer_norm(x, weight, weight),
                theirs(lambda x, w: f.layer_norm(x, [100], w, w), x, weight),
            ),
            (kp.l2_norm(x), theirs(f.normalize, x)),
            (kp.gelu(x, "tanh"), theirs(f.gelu, x, approximate="tanh")),
            *(
                (getattr(kp, each)(x), theirs(getattr(f, each), x))
                for each in ("gelu", "softplus", "leaky_relu")
            ),
        ]
    assert max(nmse(ours, wanted) for ours, wanted in pairs) < 1e-10


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_tensors_come_in_and_are_written_without_a_copy(dtype):
    import torch

    tensor = torch.arange(12, dtype=getattr(torch, dtype)).reshape(3, 4).T
    array = as_array("x", tensor)
    assert (array.dtype.name, array.ctypes.data) == (dtype, tensor.data_ptr())
    kp.add(tensor, 1, out=tensor)
    assert tensor.T.flatten().tolist() == list(range(1, 13))
    with pytest.raises(kp.DTypeError, match="grad"):
        kp.exp(tensor.requires_grad_())
