import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from rlqual.evidence import DeclaredObjective, Segment, Trajectory
from rlqual.evidence.declaration import Declaration, DeclaredOptimizer
from rlqual.reference.adamw import AdamSettings, AdamState, adam_step, scheduled_rate
from rlqual.reference.advantages import BASELINES, DEVIATIONS, centred_and_divisors
from rlqual.reference.filters import filter_token
from rlqual.reference.paired import paired_interval
from rlqual.reference.slopes import clipped_as_recorded, row_slopes


@pytest.mark.parametrize("decoupled", [True, False])
def test_the_adam_step_is_torchs(decoupled):
    random = np.random.default_rng(0)
    state = AdamState(random.normal(size=50), np.zeros(50), np.zeros(50))
    weight = torch.tensor(state.weight, requires_grad=True)
    optimizer = (torch.optim.AdamW if decoupled else torch.optim.Adam)([weight], 0.01, (0.8, 0.95), 1e-4, 0.3)
    for step in range(1, 5):
        weight.grad = torch.tensor(gradient := random.normal(size=50))
        optimizer.step()
        state = adam_step(state, gradient, AdamSettings(0.01, (0.8, 0.95), 1e-4, 0.3, step, decoupled))
        np.testing.assert_allclose(state.weight, weight.detach(), rtol=1e-12)


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize(("name", "theirs"), [("constant", "constant_with_warmup"), ("linear",) * 2, ("cosine",) * 2])
def test_schedules_are_those_of_transformers(name, theirs, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.5)
    scheduler = transformers.get_scheduler(theirs, optimizer, warmup, 10)
    declared = Declaration(10, 1, optimizer=DeclaredOptimizer(lr=0.5, schedule=name, warmup_updates=warmup))
    for update in range(1, 11):
        assert scheduled_rate(declared, update) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()


def test_an_unscored_sample_joins_no_statistic():
    for baseline, std in itertools.product(BASELINES, DEVIATIONS):
        with_none = np.divide(*centred_and_divisors([1.0, None, 0.0, 0.25], [0] * 4, baseline, std, 1e-6))
        without = np.divide(*centred_and_divisors([1.0, 0.0, 0.25], [0] * 3, baseline, std, 1e-6))
        assert with_none.tolist() == np.insert(without, 1, 0).tolist()


@pytest.mark.parametrize("rewards", [[1, 1 + 1e-9, 0], [0, 0, 0, 1], [0, 0, 1, 1], [0, 1], [0.1] * 3, [3, -1, 0.5, 9]])
def test_the_deviation_of_the_others_is_that_of_each_rest(rewards):
    rests = [np.delete(rewards, at) for at in range(len(rewards))]
    expected = [rest.std(ddof=1) if np.ptp(rest) else 1.0 for rest in rests]
    _, divisors = centred_and_divisors(rewards, [0] * len(rewards), "leave_one_out", "leave_one_out_sample", 0.0)
    np.testing.assert_allclose(divisors, expected, rtol=1e-12)


def filtered_by_transformers(logprobs, top_k, top_p, min_p):
    scores = torch.tensor(logprobs)[None]
    scores = transformers.MinPLogitsWarper(min_p)(None, scores)  # first, as vLLM has it
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return transformers.TopPLogitsWarper(top_p)(None, scores).log_softmax(-1)[0].numpy()


@pytest.mark.parametrize("seed", range(40))
def test_filter_bounds_hold_whatever_rounding_did(seed):
    random = np.random.default_rng(seed)
    top_k, top_p, slack = int(random.choice([0, 1, 5, 50])), float(random.choice([0.3, 0.9, 1.0])), 0.02
    logprobs = torch.tensor(random.normal(size=30) * 2).log_softmax(0).numpy()
    min_p = float(random.choice([0, 0.05]))
    exact = filtered_by_transformers(logprobs, top_k, top_p, min_p)
    rounded = filtered_by_transformers(logprobs + random.uniform(-slack, slack, 30) / 2, top_k, top_p, min_p)
    for token in range(30):
        sharp, loose = (filter_token(logprobs, token, top_k, top_p, allowed, min_p) for allowed in (1e-12, slack))
        assert sharp.in_support == np.isfinite(exact[token])
        if sharp.in_support:
            assert (sharp.low, sharp.high) == pytest.approx((exact[token],) * 2)
        if np.isfinite(rounded[token]):
            assert loose.in_support
            assert loose.low - slack <= rounded[token] <= loose.high + slack
    kept = np.flatnonzero(np.isfinite(exact))
    ranks = [filter_token(logprobs, token, top_k, top_p, 1e-12, min_p).rank for token in kept]
    assert np.exp(exact[kept]) @ ranks == pytest.approx(0.5)


@pytest.mark.parametrize("pairs", [6, 8, 20])
def test_the_paired_interval_covers_a_true_gain(pairs):
    random = np.random.default_rng(pairs)
    intervals = [paired_interval(0.3 + 0.2 * random.standard_t(3, pairs)) for _ in range(400 if pairs < 20 else 20)]
    assert np.mean([low <= 0.3 <= high for low, high in intervals]) >= (0.92 if pairs < 20 else 0.8)
    assert np.median([high - low for low, high in intervals]) < 0.7


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("beta", [0.0, 0.1])
@pytest.mark.parametrize("seed", range(5))
def test_a_ratio_at_a_clip_counts_on_the_side_that_a_16_bit_loss_put_it(seed, beta, level):
    """1.2 and 1.206 are one number in bfloat16, and 1.3 is another."""
    draw = np.random.default_rng(seed)
    sample = Trajectory.of([9], [1] * 12)
    old = -draw.uniform(1, 3, 12)
    objective = DeclaredObjective(kl_beta=beta, ratio_level=level, clip_high=0.2)

    def judged(ratios, trainers_clip, epsilon):
        logprobs = {"logprobs": old + np.log(ratios), "old_logprobs": old, "ref_logprobs": old - 0.5}
        row = Segment(1, 0, sample.tokens, sample.sampled, advantage=1.0, **logprobs)
        own = row_slopes(row, sample, replace(objective, clip_high=trainers_clip))
        row = replace(row, slopes=(own.reward + beta * own.kl)[None] / 37)
        return np.array_equal(clipped_as_recorded(row, sample, objective, epsilon).reward, own.reward)

    def around(ratio):
        return np.full(12, ratio) if level == "sequence" else draw.permutation([ratio] * 3 + [1.0] * 8 + [1.5])

    assert judged(around(1.206), 0.21, 2**-7)
    assert judged(around(1.196), 0.19, 2**-7)
    assert judged(around(1.206), 0.2, 2**-7)
    assert not judged(around(1.206), 0.21, 2**-23)
    assert not judged(around(1.3), 0.4, 2**-7)
