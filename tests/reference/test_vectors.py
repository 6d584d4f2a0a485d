"""The reference formulas against the objective vectors. Slopes become logit gradients by the chain rule."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from rlqual.evidence.declaration import DeclaredObjective
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.reference import token_loss
from rlqual.reference.advantages import group_relative
from rlqual.reference.aggregation import BatchShape, row_weights
from rlqual.reference.slopes import row_slopes

VECTORS = json.loads((Path(__file__).parents[1] / "vectors" / "objectives.json").read_text())
POLICY, CENTERING = VECTORS["policy_loss"], VECTORS["score_centering"]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, **VECTORS["about"]["tolerance"]["float64"])


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def entropy_and_its_gradient(logprobs):
    p, finite = np.exp(logprobs), np.where(np.isfinite(logprobs), logprobs, 0.0)
    entropy = -(p * finite).sum(axis=-1)
    return entropy, -p * (finite + entropy[..., None])


def clipped_loss(ratio, advantage, objective):
    if advantage >= 0:
        return -advantage * np.minimum(ratio, 1 + objective.clip_high)
    return -advantage * np.clip(ratio, 1 - objective.clip_low, objective.dual_clip or np.inf)


def shape_of(batch):
    arrays = (np.array(batch[key]) for key in ("trained_length", "group_id", "microbatch_id"))
    return BatchShape(*arrays, batch["constant_length"])


@pytest.mark.parametrize(
    "case", [*VECTORS["advantages"]["cases"], VECTORS["advantages"]["ragged_interleaved_with_singleton"]]
)
def test_advantages(case):
    case = VECTORS["advantages"] | case
    objective = DeclaredObjective(baseline=case["baseline"], std=case["std"], std_eps=case["eps"])
    found = group_relative(np.array(case["rewards"], float), np.array(case["group_id"]), objective)
    assert_close(found, case["expected"])


@pytest.mark.parametrize("name", POLICY["weights_with_empty_sample"]["expected"])
def test_an_empty_sample_weighs_nothing_but_is_counted(name):
    vector = POLICY["weights_with_empty_sample"]
    assert_close(row_weights(name, shape_of(vector)), vector["expected"][name])


@pytest.mark.parametrize("name", ["token_mean", "sample_mean"])
def test_client_side_weighting(name):
    weights = row_weights(name, shape_of(POLICY["batch"]))
    assert_close(weights * POLICY["batch"]["advantage"], POLICY["client_side_identity"][name])


@pytest.mark.parametrize("case", POLICY["cases"], ids=lambda case: case["name"])
def test_policy_loss_and_gradient(case):
    batch, config = POLICY["batch"], POLICY["config_defaults"] | case["config"]
    objective = DeclaredObjective(
        clip_low=config["eps_low"],
        clip_high=config["eps_high"],
        dual_clip=config["dual_clip"],
        kl_beta=config["beta"],
        kl_estimator=config["kl"] or "k3",
        kl_times_ratio=config["kl_times_ratio"],
        importance=config["is_mode"] or "none",
        importance_low=config.get("is_low", 0.0),
        importance_high=config.get("is_high", 2.0),
    )
    distribution = log_softmax(np.array(batch["logits"]) / batch["temperature"])
    onehot = np.eye(distribution.shape[1])[batch["token_id"]]
    entropy, entropy_gradient = entropy_and_its_gradient(distribution)
    loss, gradient = 0.0, np.zeros_like(distribution)
    for index, weight in enumerate(row_weights(config["aggregation"], shape_of(batch))):
        own = (np.array(batch["sample_of_token"]) == index) & (np.array(batch["loss_mask"]) == 1)
        logprobs, advantage = (distribution * onehot).sum(axis=1)[own], batch["advantage"][index]
        old, ref, sampler = (np.array(batch[f"{whose}_logprob"])[own] for whose in ("old", "ref", "sampler"))
        old = logprobs if config["on_policy"] else old
        slopes = slopes_of(objective, advantage, sampler, logprobs=logprobs, old_logprobs=old, ref_logprobs=ref)
        slope = slopes.reward + config["beta"] * slopes.kl
        gradient[own] = weight * slope[:, None] * (onehot - np.exp(distribution))[own]
        gradient[own] -= weight * config["entropy_coef"] * entropy_gradient[own]
        values = clipped_loss(np.exp(logprobs - old), advantage, objective)
        if config["is_mode"]:
            values *= token_loss.importance(old, sampler, objective)
        values += (
            config["beta"] * token_loss.kl(logprobs, old, ref, objective).value - config["entropy_coef"] * entropy[own]
        )
        loss += weight * values.sum()
    assert_close(loss, case["expected"]["loss"])
    assert_close(gradient / batch["temperature"], case["expected"]["grad_logits"])


def slopes_of(objective, advantage, sampler, **logprobs):
    """In float64 throughout, as the vectors are."""
    sample = dataclasses.replace(Trajectory.of([0], [0] * len(sampler)), logprobs=np.array(sampler))
    return row_slopes(Segment(1, 0, sample.tokens, sample.sampled, advantage=advantage, **logprobs), sample, objective)


def centered_token(logits, token, sampled, ids, candidates, advantage, weighting, filtered):
    """One token's loss, its gradient by the tempered logits, and the trainer's distribution."""
    objective = dataclasses.replace(DeclaredObjective(), score_centering=weighting)
    ids, candidates = np.array(ids), np.array([-np.inf if value is None else value for value in candidates])
    support = np.isin(np.arange(len(logits)), ids) if filtered else True
    distribution = log_softmax(np.where(support, logits, -np.inf))
    head = np.where(ids >= 0, distribution[ids], 0.0)
    (own,) = slopes_of(objective, advantage, [sampled], logprobs=distribution[[token]]).reward
    others = advantage * token_loss.centering_coefficients(head[None], candidates[None], objective, filtered)[0]
    onehot, p = np.eye(len(logits)), np.exp(distribution)
    return (
        own * distribution[token] + others @ head,
        own * (onehot[token] - p) + others @ (onehot[ids] - p),
        distribution,
    )


@pytest.mark.parametrize("weighting", range(3))
@pytest.mark.parametrize("mode", ["unfiltered", "filtered"])
def test_score_centering(mode, weighting):
    vector = CENTERING[mode]
    case, trained = vector["cases"][weighting], np.flatnonzero(vector["loss_mask"])
    logits = np.array(vector["logits"]) / vector["temperature"]
    losses, gradient = [], np.zeros_like(logits)
    for at in trained:
        keys = ("token_id", "sampler_logprob", "candidate_ids", "candidate_logprobs", "advantage")
        loss, own, distribution = centered_token(
            logits[at], *(vector[key][at] for key in keys), case["weighting"], vector["filtered"]
        )
        losses.append(loss)
        gradient[at] = own - vector["entropy_coef"] * entropy_and_its_gradient(distribution)[1]
    assert_close(losses, case["expected"]["token_loss"])
    assert_close(gradient / len(trained) / vector["temperature"], case["expected"]["grad_logits"])


@pytest.mark.parametrize("weighting", ["none", "tis", "mis"])
@pytest.mark.parametrize("case", CENTERING["constant_reward"]["cases"], ids=lambda case: case["name"])
def test_mean_gradient_under_a_constant_reward(case, weighting):
    vector, q = CENTERING["constant_reward"], np.array(case["sampler_probs"])
    logits, ids = np.array(vector["logits"]) / vector["temperature"], case["candidate_ids"]
    mean = sum(
        q[token]
        * centered_token(
            logits, token, np.log(q[token]), ids, np.log(q[ids]), vector["advantage"], weighting, case["filtered"]
        )[1]
        for token in np.flatnonzero(q)
    )
    assert_close(mean / vector["temperature"], case["expected_mean_grad_logits"][weighting])
