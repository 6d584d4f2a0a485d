"""Each healthy case qualifies, and its evidence shows the thing that makes people suspect it."""

import math

import pytest

from rlqual.evidence import read_run
from rlqual.faults.catalogue import catalogue
from rlqual.faults.trials import Finding


@pytest.fixture(params=["small", pytest.param("shipped", marks=pytest.mark.long)])
def run(trial, request):
    """The continuous phase of the case that the test is named after."""
    tried = trial(request.node.originalname.removeprefix("test_").replace("_", "-"), request.param)
    assert tried.finding is Finding.PASSED, tried.run.problems
    return read_run(tried.run.folder).arms[0].continuous


def loss_of(step):
    """At a ratio of 1 and with no KL term, a token's loss equals its slope."""
    return sum(slope for row in step.segments for slope in row.slopes[-1])


def kl_of(step):
    gaps = [ref - own for row in step.segments for own, ref in zip(row.logprobs, row.ref_logprobs, strict=True)]
    return sum(math.expm1(gap) - gap for gap in gaps) / len(gaps)


def sampler_gap(run):
    """The largest difference between the sampler's and the trainer's log-probabilities in the first update."""
    drawn = {sample.id: sample.logprobs for sample in run.batches[0].samples}
    return max(
        abs(a - b) for row in run.steps[0].segments for a, b in zip(row.logprobs, drawn[row.sample], strict=True)
    )


def flat_groups(batch):
    return [group for group in batch.groups.values() if len({sample.reward for sample in group}) == 1]


def weights_moved(run, update):
    probes = run.workers[0].probes[update]
    return (probes.weight_before != probes.weight_after).any()


def test_every_case_has_a_test():
    healthy = [entry for entry in catalogue().values() if not entry.is_fault and not entry.job]
    cases = {f"test_{entry.id.replace('-', '_')}" for entry in healthy}
    assert len(cases) == 14
    assert cases <= globals().keys()


def test_loss_zero(run):
    for step in run.steps:
        assert abs(loss_of(step)) < 1e-6
        assert step.gradient_norm > 0.1


def test_kl_zero_at_start(run):
    first, second, third = map(kl_of, run.steps)
    assert first < 1e-12
    assert 1e-4 < second < third


def test_ratio_always_one(run):
    for step, batch in zip(run.steps, run.batches, strict=True):
        assert batch.shares[0].policy_version == step.index - 1
        assert all(row.old_logprobs is None for row in step.segments)
    tokens = sum(len(row.trained) for row in run.steps[0].segments)
    for row in run.steps[0].segments:  # a clipped token would have no slope
        assert row.slopes[-1] == pytest.approx([-row.advantage / tokens] * len(row.trained), abs=1e-7)


def test_negative_loss(run):
    losses = [loss_of(step) for step in run.steps]
    assert min(losses) < -0.01
    assert max(losses) > 0.01


def test_no_reference_model(run):
    assert run.workers[0].start.state.reference is None
    assert {row.ref_logprobs for step in run.steps for row in step.segments} == {None}


def test_warmup_lr_zero(run):
    first = run.steps[0].shares[0]
    assert {(tensor.lr, tensor.step_after) for tensor in first.tensors} == {(0.0, 1)}
    assert first.state.optimizer != run.workers[0].start.state.optimizer
    assert (weights_moved(run, 1), weights_moved(run, 2)) == (False, True)


def test_lora_a_zero_gradient(run):
    first, second = (
        [tensor.gradient_norm for tensor in step.shares[0].tensors if "lora_A" in tensor.name] for step in run.steps[:2]
    )
    assert set(first) == {0.0}
    assert min(second) > 0


def test_one_flat_group(run):
    batch = run.batches[0]
    assert 0 < len(flat_groups(batch)) < len(batch.groups)
    assert {sample.advantage for group in flat_groups(batch) for sample in group} == {0.0}


@pytest.mark.long
def test_one_flat_step(run):
    assert [len(flat_groups(batch)) == len(batch.groups) for batch in run.batches] == [False, True, False]
    assert run.steps[1].gradient_norm == 0
    probes, tensor = run.workers[0].probes[2], run.steps[1].shares[0].tensors[0]
    decayed = probes.weight_before * (1 - tensor.lr * tensor.weight_decay)
    assert abs(probes.weight_after - decayed).max() > tensor.lr / 2


def test_flat_group_residue(run):
    flat = [sample for group in flat_groups(run.batches[0]) for sample in group]
    assert {sample.reward for sample in flat} == {0.2}
    assert all(0 < abs(sample.advantage) < 1e-3 for sample in flat)


@pytest.mark.long
def test_bf16_logprob_gap(run):
    assert run.steps[0].shares[0].forward_dtype == "bfloat16"
    assert sampler_gap(run) > 5e-3


def test_logged_norm_above_limit(run):
    limit = run.workers[0].start.settings["optimizer.clip_norm"]
    assert min(step.gradient_norm for step in run.steps) > 2 * limit


def test_tied_weights_one_name(run):
    sampler, trainer = run.batches[0].shares[0].sampler.fingerprints, run.workers[0].start.fingerprints
    assert sampler.keys() - trainer.keys() == {"lm_head.weight"}
    assert sampler["lm_head.weight"] == trainer["model.embed_tokens.weight"]


def test_rotary_left_padding(run):
    assert max(row.column for row in run.steps[0].segments) > 5
    assert 0 < sampler_gap(run) < 1e-4
