"""The trainer's own functions against tests/vectors/objectives.json."""

import dataclasses
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rlqual.recipe.schema import Objective
from rlqual.trainer.batches import PaddedBatch
from rlqual.trainer.candidates import CenteringError, Head, append_turn, check_head, validate_score_centering
from rlqual.trainer.logprobs import Scoring, read_scores
from rlqual.trainer.losses import Count, LossInputs, group_advantages, micro_batch_loss, token_losses, token_weights

VECTORS = json.loads((Path(__file__).parents[1] / "vectors" / "objectives.json").read_text())
ADVANTAGES, POLICY, CENTERING = (VECTORS[key] for key in ("advantages", "policy_loss", "score_centering"))
WEIGHTINGS = ("none", "tis", "mis")


def exact(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_matches(found, expected, tolerance=1e-10):
    torch.testing.assert_close(
        found.double(), torch.as_tensor(expected, dtype=torch.float64), atol=tolerance, rtol=tolerance
    )


def scores_of(logits, source, tokens, temperature, head_ids=None, filtered=False):
    batch = PaddedBatch([], tokens, None, None, None, None, None, head_ids)
    return read_scores(logits[None], source, batch, Scoring(temperature, entropy=True, renormalise=filtered))


def counts_of(vector):
    facts = zip(vector["group_id"], vector["microbatch_id"], vector["trained_length"], strict=True)
    return [Count(sample, group, 0, micro_batch, tokens) for sample, (group, micro_batch, tokens) in enumerate(facts)]


@pytest.mark.parametrize("case", [*ADVANTAGES["cases"], ADVANTAGES["ragged_interleaved_with_singleton"]])
def test_advantages(case):
    case = ADVANTAGES | case
    objective = Objective(baseline=case["baseline"], std=case["std"], std_eps=case["eps"])
    assert_matches(exact(group_advantages(case["rewards"], case["group_id"], objective)), case["expected"])


def policy_loss(config, **changes):
    batch, config = POLICY["batch"], POLICY["config_defaults"] | config
    objective = Objective(
        aggregation=config["aggregation"],
        constant_length=batch["constant_length"],
        clip_low=config["eps_low"],
        clip_high=config["eps_high"],
        dual_clip=config["dual_clip"],
        kl_beta=config["beta"],
        kl_estimator=config["kl"] or "k3",
        kl_times_ratio=config["kl_times_ratio"],
        importance=config["is_mode"] or "none",
        importance_low=config.get("is_low", 0.0),
        importance_high=config.get("is_high", 2.0),
        entropy_coef=config["entropy_coef"],
        **changes,
    )
    rows = [[at for at, of in enumerate(batch["sample_of_token"]) if of == sample] for sample in range(6)]
    source = torch.tensor([row + [-1] * (4 - len(row)) for row in rows])
    logits = exact(batch["logits"]).requires_grad_()
    inputs = LossInputs(
        scores=scores_of(logits, source, torch.tensor(batch["token_id"])[source], batch["temperature"]),
        mask=torch.tensor(batch["loss_mask"]).bool()[source] & (source >= 0),
        advantages=exact(batch["advantage"]),
        sampler_logprobs=exact(batch["sampler_logprob"])[source],
        old_logprobs=None if config["on_policy"] else exact(batch["old_logprob"])[source],
        ref_logprobs=exact(batch["ref_logprob"])[source],
    )
    weights = exact(token_weights(counts_of(batch), objective))
    loss = micro_batch_loss(inputs, weights, objective)
    loss.backward()
    return {"token_weight_per_sample": weights, "loss": loss.detach(), "grad_logits": logits.grad}


@pytest.mark.parametrize("case", POLICY["cases"], ids=lambda case: case["name"])
def test_policy_loss(case):
    found = policy_loss(case["config"])
    for name in found.keys() & case["expected"].keys():
        assert_matches(found[name], case["expected"][name])


@pytest.mark.parametrize("name", ["token_mean", "sample_mean"])
def test_weights_sent_as_advantages_give_the_same_gradient(name):
    case = next(case for case in POLICY["cases"] if case["name"] == name)
    found = policy_loss(case["config"], client_weighting=True)
    sent = found["token_weight_per_sample"] * exact(POLICY["batch"]["advantage"])
    assert_matches(sent, POLICY["client_side_identity"][name])
    assert_matches(found["grad_logits"], case["expected"]["grad_logits"])


@pytest.mark.parametrize(("name", "expected"), POLICY["weights_with_empty_sample"]["expected"].items())
def test_a_sample_without_tokens_weighs_nothing_and_still_counts(name, expected):
    vector = POLICY["weights_with_empty_sample"]
    objective = Objective(aggregation=name, constant_length=vector["constant_length"])
    assert_matches(exact(token_weights(counts_of(vector), objective)), expected)


def centering(vector, weighting, dtype=torch.float64):
    """The loss's inputs for a vector whose rows are one token each."""
    logits = torch.tensor(vector["logits"], dtype=dtype, requires_grad=True)
    heads = [[-math.inf if value is None else value for value in row] for row in vector["candidate_logprobs"]]
    source, tokens = torch.arange(len(logits))[:, None], torch.tensor(vector["token_id"])[:, None]
    head_ids = torch.tensor(vector["candidate_ids"])[:, None]
    inputs = LossInputs(
        scores=scores_of(logits, source, tokens, vector["temperature"], head_ids, vector["filtered"]),
        mask=torch.tensor(vector["loss_mask"]).bool()[:, None],
        advantages=torch.tensor(vector["advantage"], dtype=dtype),
        sampler_logprobs=torch.tensor(vector["sampler_logprob"], dtype=dtype)[:, None],
        sampler_head_logprobs=torch.tensor(heads, dtype=dtype)[:, None],
        filtered=vector["filtered"],
    )
    return logits, inputs, Objective(score_centering=weighting, kl_beta=0, entropy_coef=vector["entropy_coef"])


@pytest.mark.parametrize("mode", ["unfiltered", "filtered"])
@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 2e-6)])
def test_score_centering(mode, weighting, dtype, tolerance):
    expected = next(case["expected"] for case in CENTERING[mode]["cases"] if case["weighting"] == weighting)
    logits, inputs, objective = centering(CENTERING[mode], weighting, dtype)
    loss = micro_batch_loss(inputs, torch.full((5,), 1 / 4, dtype=dtype), objective)
    loss.backward()
    without_entropy = token_losses(inputs, dataclasses.replace(objective, entropy_coef=0))
    assert_matches(without_entropy[inputs.mask], expected["token_loss"], tolerance)
    assert_matches(inputs.scores.entropy[inputs.mask], expected["entropy"], tolerance)
    assert_matches(loss, expected["loss"], tolerance)
    assert_matches(logits.grad, expected["grad_logits"], tolerance)


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_score_centering_in_float32_has_the_dense_gradient(filtered, weighting):
    random = torch.Generator().manual_seed(0)
    z = torch.randn(16, 50, generator=random).double()
    sampler = (z + torch.randn(16, 50, generator=random)).log_softmax(-1)
    head, ids = sampler.topk(6)
    in_head = torch.zeros_like(z, dtype=torch.bool).scatter(1, ids, True)
    if filtered:
        sampler = sampler.masked_fill(~in_head, -math.inf).log_softmax(-1)
        head = sampler.gather(1, ids)
    tokens, advantages = sampler.exp().multinomial(1, generator=random), torch.randn(16, generator=random).double()
    vector = {"temperature": 0.7, "filtered": filtered, "entropy_coef": 0.05, "loss_mask": [1] * 16}
    tensors = {"logits": z, "token_id": tokens[:, 0], "advantage": advantages, "candidate_ids": ids}
    tensors |= {"candidate_logprobs": head, "sampler_logprob": sampler.gather(1, tokens)[:, 0]}
    logits, inputs, objective = centering(
        vector | {k: v.tolist() for k, v in tensors.items()}, weighting, torch.float32
    )
    micro_batch_loss(inputs, torch.ones(16), objective).backward()

    f = {"none": torch.ones_like, "tis": lambda x: x.clamp(max=2), "mis": lambda x: x * ((x >= 0.5) & (x <= 5))}[
        weighting
    ]
    logp = (z.requires_grad_() / 0.7).masked_fill(~in_head & filtered, -1e4).log_softmax(-1)
    p, q = logp.detach().exp(), sampler.exp()
    if not filtered:
        q = torch.where(in_head, q, p * ((q * ~in_head).sum(-1) / (p * ~in_head).sum(-1))[:, None])
    own = (f(p / sampler.exp()).gather(1, tokens) * logp.gather(1, tokens))[:, 0]
    expected = (torch.where(q > 0, q * f(p / q), 0.0) * logp).sum(-1)
    (-advantages * (own - expected) + 0.05 * (logp.exp() * logp).sum(-1)).sum().backward()
    assert_matches(logits.grad, z.grad, 2e-6)


@pytest.mark.parametrize("case", CENTERING["constant_reward"]["cases"], ids=lambda case: case["name"])
@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_a_constant_reward_has_the_expected_drift(case, weighting):
    shared, q = CENTERING["constant_reward"], case["sampler_probs"]
    tokens = [token for token, chance in enumerate(q) if chance]
    each = {"logits": shared["logits"], "advantage": shared["advantage"], "loss_mask": 1}
    each |= {
        "candidate_ids": case["candidate_ids"],
        "candidate_logprobs": [math.log(q[v]) for v in case["candidate_ids"]],
    }
    vector = {name: [value] * len(tokens) for name, value in each.items()}
    vector |= {"token_id": tokens, "sampler_logprob": [math.log(q[token]) for token in tokens], "entropy_coef": 0}
    logits, inputs, objective = centering(shared | case | vector, weighting)
    micro_batch_loss(inputs, exact(q)[tokens], objective).backward()
    assert_matches(logits.grad.sum(0), case["expected_mean_grad_logits"][weighting])


def broken_rule(check, *arguments, **options):
    try:
        check(*arguments, **options)
    except CenteringError as error:
        return error.rule
    return None


@pytest.mark.parametrize("case", CENTERING["record_validation"]["cases"], ids=lambda case: case["error"])
def test_record_validation(case):
    head = Head(case["candidate_ids"], list(map(math.log, case["candidate_probs"])), case.get("support_ids"))
    options = {"filtered": case["filtered"], "limit": CENTERING["record_validation"]["candidate_count"]}
    assert broken_rule(check_head, case["token_id"], math.log(case["sampler_prob"]), head, **options) == case["error"]


@pytest.mark.parametrize("case", CENTERING["append_turn"]["cases"])
def test_append_turn(case):
    stored, count = [Head([1], [0.0], [1])] * case["stored_rows"], case["generated_tokens"]
    arguments = stored, [1] * count, [0.0] * count, None if case["payload"] == "absent" else []
    assert broken_rule(append_turn, *arguments, filtered=case["filtered"], limit=3) == case["error"]
    after = stored if case["error"] else append_turn(*arguments, filtered=case["filtered"], limit=3)
    assert len(after) == case["rows_after"]


@pytest.mark.parametrize("case", CENTERING["startup_validation"]["cases"], ids=lambda case: str(case["overrides"]))
def test_startup_validation(case):
    settings = CENTERING["startup_validation"]["defaults"] | case["overrides"]
    assert broken_rule(validate_score_centering, **settings) == case["error"]
    assert broken_rule(validate_score_centering, **case["overrides"]) == case["error"]


def test_the_validator_and_the_job_import_without_torch():
    code = "import sys, rlqual.trainer.candidates, rlqual.trainer.job; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
