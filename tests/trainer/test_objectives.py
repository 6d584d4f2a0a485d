"""What the vectors do not cover: loop weights, unscored samples, and empty rows."""

import math

import pytest
import torch

from rlqual.evidence.trajectories import Trajectory
from rlqual.recipe.schema import Objective
from rlqual.trainer.batches import pad_samples
from rlqual.trainer.logprobs import Scores, Scoring, score_tokens
from rlqual.trainer.losses import LossInputs, group_advantages, loop_weights, micro_batch_loss
from tests.models.zoo import loaded

CPU = torch.device("cpu")
SAMPLES = [
    Trajectory.of([0, 20, 21], [30, 31, 1], id=0, group=0, advantage=1.0),
    Trajectory.of([0, 20, 21], [30, 40, 41, 42], id=1, group=0, finish="length", advantage=-1.0),
    Trajectory.of([0, 22], [1], id=2, group=1, advantage=0.5),
]


def gradient(model, objective, samples=SAMPLES, fast=True):
    prompts = [sample.prompt.tolist() for sample in samples]
    batch = pad_samples(prompts, samples, pad=1, mask_truncated=objective.mask_truncated, device=CPU)
    scores = score_tokens(model, batch, Scoring(0.9, fast=fast, every_loop=objective.name == "rltt"))
    reference = scores.last.detach() - 0.3
    inputs = LossInputs(scores, batch.loss_mask, batch.advantages, batch.sampler_logprobs, ref_logprobs=reference)
    model.zero_grad()
    micro_batch_loss(inputs, torch.ones(len(samples)), objective).backward()
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in model.parameters()])


@pytest.mark.parametrize("name", ["tiny", "tiny-ouro", "tiny-hrm"])
def test_rltt_on_the_last_loop_is_grpo_and_uniform_is_not(name):
    model = loaded(name, loops=3)
    grpo = gradient(model, Objective(kl_beta=0.1))
    last = gradient(model, Objective(name="rltt", loop_weights="last", kl_beta=0.1))
    uniform = gradient(model, Objective(name="rltt", kl_beta=0.1))
    assert (last - grpo).norm() < 1e-5 * grpo.norm()
    assert (uniform - grpo).norm() > 0.05 * grpo.norm()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"loop_weights": "uniform"}, [0.25] * 4),
        ({"loop_weights": "progressive"}, [0.1, 0.2, 0.3, 0.4]),
        ({"loop_weights": "progressive", "loop_alpha": 2}, [1 / 30, 4 / 30, 9 / 30, 16 / 30]),
        ({"loop_weights": "last"}, [0, 0, 0, 1]),
        ({"loop_weights": "learned", "loop_tau": 0.5}, [1 / 7, 1 / 7, 1 / 7, 4 / 7]),
        ({"loop_weights": "exit_pdf"}, [0.5, 0.1, 0.1, 0.3]),
    ],
)
def test_loop_weights(settings, expected):
    scores = Scores(torch.zeros(4, 1, 1), exit_gates=torch.tensor([0.5, 0.2, 0.25, 0.9]).view(4, 1, 1))
    inputs = LossInputs(scores, None, None, None, mix=torch.tensor([0, 0, 0, math.log(2)]))
    assert loop_weights(inputs, Objective(**settings)).flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("detached", [False, True])
def test_the_exit_gate_learns_unless_its_distribution_is_detached(detached):
    model = loaded("tiny-ouro")
    gradient(model, Objective(name="rltt", loop_weights="exit_pdf", detach_exit_pdf=detached))
    found = model.model.early_exit_gate.weight.grad
    assert found is None if detached else found.abs().sum() > 0


@pytest.mark.parametrize("fast", [False, True])
def test_an_aborted_or_masked_sample_adds_nothing(fast):
    model, objective = loaded("tiny"), Objective(mask_truncated=True)
    aborted = Trajectory.of([0, 22], [], id=2, group=1, finish="abort", advantage=0.5)
    alone = gradient(model, objective, SAMPLES[:1], fast)
    assert (gradient(model, objective, [*SAMPLES[:2], aborted], fast) - alone).norm() < 1e-5 * alone.norm()
    assert not gradient(model, objective, [aborted], fast).any()


def test_an_unscored_sample_is_left_out_of_its_group():
    assert group_advantages([1.0, None, 0.0, None], [0, 0, 0, 1], Objective(std="none")) == [0.5, 0, -0.5, 0]


def test_equal_rewards_leave_no_rounding_residue():
    assert group_advantages([0.1] * 3, [0] * 3, Objective(std_eps=0)) == [0, 0, 0]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_reward_is_not_hidden(bad):
    assert all(map(math.isnan, group_advantages([bad, bad], [0, 0], Objective())))
