import numpy as np
import pytest

from rlqual.evidence.records import Evaluation, Outcome, Plan
from rlqual.evidence.views import ArmEvidence, PhaseEvidence, WorkerEvidence
from rlqual.gates.judgement import judge_gate
from rlqual.gates.result import Status, Verdict
from tests.support.runs import ONE_ARM, result_of, run_tiny

LEARNING = (ONE_ARM, "require=[convergence]", "training.updates=12", "training.split_after=11", "optimizer.lr=3e-3")


def judged(before, after):
    first, last = (Evaluation({str(n): list(rewards) for n, rewards in enumerate(side)}) for side in (before, after))
    phase = PhaseEvidence("continuous", [WorkerEvidence(0, before=first, after=last)], Outcome("finished"))
    return judge_gate(ArmEvidence("arm", Plan(require=["convergence"]), phase), "convergence")


@pytest.mark.parametrize(("prompts", "samples"), [(6, 4), (8, 16), (12, 1)])
def test_with_no_true_gain_it_passes_at_most_one_time_in_twenty(prompts, samples):
    random = np.random.default_rng(prompts)
    statuses = []
    for _ in range(1000):
        solved = random.beta(0.8, 1.5, (prompts, 1))
        statuses.append(judged(*(random.random((2, prompts, samples)) < solved).astype(float)).status)
    assert statuses.count(Status.PASS) <= 50
    assert statuses.count(Status.FAIL) <= 50


def test_a_rise_passes_with_its_interval_and_a_fall_fails():
    low, high = np.linspace(0, 0.3, 8)[:, None], np.linspace(0.9, 0.7, 8)[:, None]
    rise = judged(low, high)
    assert rise.status is Status.PASS
    assert 0 < rise.measured["interval"][0] < rise.measured["gain"] < rise.measured["interval"][1]
    assert judged(high, low).status is Status.FAIL


def test_no_change_and_too_few_prompts_are_unmeasured():
    assert judged(np.ones((8, 4)), np.ones((8, 4))).status is Status.UNMEASURED
    assert "hold out 6 or more" in judged(np.zeros((5, 4)), np.ones((5, 4))).cause


def test_the_tiny_model_learns(tmp_path):
    _, judgement = run_tiny(tmp_path, *LEARNING)
    assert result_of(judgement, "convergence").status is Status.PASS
    assert judgement.verdict is Verdict.QUALIFIED


@pytest.mark.long
def test_a_rate_too_low_to_learn_is_inconclusive(tmp_path):
    _, judgement = run_tiny(tmp_path, ONE_ARM, "require=[convergence]", "optimizer.lr=1e-7")
    assert "which chance explains" in result_of(judgement, "convergence").cause
    assert judgement.verdict is Verdict.INCONCLUSIVE


@pytest.mark.long
def test_a_negated_loss_does_not_pass(tmp_path):
    _, judgement = run_tiny(tmp_path, *LEARNING, parts="rlqual.faults.injections.losses:loss_sign_flipped")
    assert "reward does not rise but falls" in result_of(judgement, "convergence").cause
    assert judgement.verdict is Verdict.REJECTED
