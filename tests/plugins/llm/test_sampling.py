import numpy as np
import pytest

from kernport_llm.sampling import Sampler

PROBABILITIES = np.array([0.15, 0.5, 0.05, 0.3, 0])
with np.errstate(divide="ignore"):
    LOGITS = np.float32(np.log(PROBABILITIES) + 100)


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1, "top_k": 2}, [0, 0.5, 0, 0.3, 0]),
        ({"temperature": 1, "top_k": 99}, PROBABILITIES),
        ({"temperature": 1, "top_p": 0.85}, [0.15, 0.5, 0, 0.3, 0]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
    ],
    ids=str,
)
def test_tokens_are_drawn_with_the_right_odds(options, odds):
    sample = Sampler(seed=0, **options)
    shares = np.bincount([sample(LOGITS) for _ in range(3000)], minlength=5) / 3000
    np.testing.assert_allclose(shares, odds / np.sum(odds), atol=0.03)
    np.testing.assert_array_equal(shares > 0, np.greater(odds, 0))


def test_top_p_over_equal_logits():
    sample = Sampler(temperature=1, top_p=0.25, seed=0)
    assert len({sample(np.zeros(10, np.float32)) for _ in range(200)}) == 3
