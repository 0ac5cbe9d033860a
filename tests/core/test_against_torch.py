"""The conformance suite's references are ours, so these tie them to someone else's."""

import numpy as np
import pytest

import kernport as kp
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
    assert max(nmse(ours, wanted) for ours, wanted in pairs) < 1e-10
