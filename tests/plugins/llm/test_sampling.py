import numpy as np
import pytest

from kernport_llm.files.sampling import sampling_from_gguf
from kernport_llm.files.settings import Settings
from kernport_llm.sampling import Sampler

NO_PROMPT = np.zeros(0, np.int32)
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
        ({"temperature": 1e300}, [1, 1, 1, 1, 0]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "min_p": 0.25}, [0.15, 0.5, 0, 0.3, 0]),
        ({"temperature": 1, "min_p": 1}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "min_p": 0.5, "top_p": 0.6}, [0, 0.5, 0, 0.3, 0]),
    ],
    ids=str,
)
def test_tokens_are_drawn_with_the_right_odds(options, odds):
    sample = Sampler(NO_PROMPT, seed=0, **options)
    shares = np.bincount([sample(LOGITS) for _ in range(3000)], minlength=5) / 3000
    np.testing.assert_allclose(shares, odds / np.sum(odds), atol=0.03)
    np.testing.assert_array_equal(shares > 0, np.greater(odds, 0))


def test_top_p_over_equal_logits():
    sample = Sampler(NO_PROMPT, temperature=1, top_p=0.25, seed=0)
    assert len({sample(np.zeros(10, np.float32)) for _ in range(200)}) == 3


def test_the_penalty_counts_the_prompt_and_the_answer_and_leaves_the_logits_alone():
    for logits in np.float32([[4, 3, 2.5, 0], [-2, -3, -3.5, -9]]):
        logits.flags.writeable = False
        sample = Sampler(np.int32([0, 0]), repetition_penalty=2)
        assert [sample(logits) for _ in range(4)] == [1, 2, 0, 0]


@pytest.mark.parametrize("options", [{"top_k": 6}, {"top_k": 600}, {"top_p": 0.999}, {}], ids=str)
def test_every_part_of_a_large_vocabulary_is_reached(options):
    logits, likely = np.full(5003, -40, np.float32), [0, 511, 512, 1024, 4608, 5002]
    logits[likely] = np.log(odds := np.array([1, 2, 3, 1, 2, 3]) / 12)
    sample = Sampler(NO_PROMPT, temperature=1, seed=0, **options)
    tokens, counts = np.unique([sample(logits) for _ in range(1000)], return_counts=True)
    assert tokens.tolist() == likely
    np.testing.assert_allclose(counts / 1000, odds, atol=0.05)


@pytest.mark.parametrize(
    ("stated", "meant"),
    [
        ({"top_k": 64}, {"temperature": 1, "top_k": 64}),
        ({"temp": 0.5, "top_k": -1, "top_p": 7.0, "penalty_repeat": 0.0}, {"temperature": 0.5}),
        ({"penalty_repeat": 1.5}, {"repetition_penalty": 1.5}),
    ],
)
def test_what_a_gguf_files_defaults_mean(tmp_path, stated, meant):
    metadata = {f"general.sampling.{key}": value for key, value in stated.items()}
    assert sampling_from_gguf(Settings(tmp_path, metadata)) == meant


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_the_odds_are_those_of_transformers(seed):
    import torch
    from transformers.generation import logits_process as peer

    rng = np.random.default_rng(seed)
    logits = rng.standard_normal(3000, np.float32) * 4
    prompt = np.argsort(-logits)[:6:2].astype(np.int32)
    temperature, penalty = rng.uniform(0.6, 1.1), rng.uniform(1, 1.3)
    top_k, top_p, min_p = [3000, 12, 40][seed % 3], [0.5, 0.9][seed % 2], [0, 0.03][seed // 6]
    steps = [
        peer.RepetitionPenaltyLogitsProcessor(penalty),
        peer.TemperatureLogitsWarper(temperature),
        peer.TopKLogitsWarper(top_k),
        peer.TopPLogitsWarper(top_p),
        peer.MinPLogitsWarper(min_p),
    ]
    scores = peer.LogitsProcessorList(steps)(
        torch.tensor(prompt[None]).long(), torch.tensor(logits[None])
    )
    odds = scores[0].softmax(0).numpy()

    options = temperature, top_k, top_p, min_p, penalty
    tokens = [Sampler(prompt, *options, seed=each)(logits) for each in range(2000)]
    shares = np.bincount(tokens, minlength=3000) / 2000
    np.testing.assert_allclose(shares, odds, atol=0.04)
    assert not shares[odds == 0].any()
    assert shares[odds > 0.005].all()
