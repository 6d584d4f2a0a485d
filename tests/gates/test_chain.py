"""The chain's logic, on sound evidence with one thing changed. Real faulty runs are in tests/faults."""

from dataclasses import replace

import pytest

from rlqual.evidence.records import Heldout, Outcome
from rlqual.evidence.views import ArmEvidence, PhaseEvidence, WorkerEvidence
from rlqual.gates.judgement import judge_arm, judge_gate
from rlqual.gates.result import Status, Verdict
from rlqual.gates.table import CHAIN
from rlqual.packets import load_packet, locate_packet
from tests.gates.editing import as_tokens, edit_samples, edit_update
from tests.support.runs import ONE_ARM, result_of, run_tiny

FLAT_AT_FIRST = """
def reward(prompts, completion_ids, **fields):
    return [0 if prompt in {flat!r} else sum(ids) for prompt, ids in zip(prompts, completion_ids)]
"""


def statuses(arm):
    return {result.gate: result.status for result in judge_arm(arm)}


def test_a_healthy_run_passes_all_but_convergence(arm):
    assert {gate for gate, status in statuses(arm).items() if status is not Status.PASS} == {"convergence"}


def test_no_evidence_passes_nothing():
    assert set(statuses(ArmEvidence("empty")).values()) == {Status.UNMEASURED}


def test_mixed_rewards_and_kept_advantages_in_different_updates_do_not_pass(arm):
    edit_update(arm.continuous, 1, rows=lambda row: {"trained": [], "logprobs": [], "ref_logprobs": [], "slopes": [[]]})
    arm.continuous.workers[0].replayed_updates.clear()
    for later in (2, 3):
        edit_samples(arm.continuous, lambda sample: {"reward": 1.0}, only=later)
    found = statuses(arm)
    assert [found[gate] for gate in CHAIN] == ["pass", "pass", "fail", *["blocked"] * 4]


def test_a_gradient_in_another_update_than_the_reward_signal_does_not_pass(arm):
    edit_update(arm.continuous, 1, tensors=lambda tensor: {"gradient_norm": 0.0})
    for later in (2, 3):
        edit_samples(arm.continuous, lambda sample: {"reward": 1.0}, only=later)
    found = statuses(arm)
    assert [found[gate] for gate in CHAIN] == ["pass", "pass", "pass", "fail", *["blocked"] * 3]
    assert "different updates" in judge_gate(arm, "finite-gradients").cause


@pytest.mark.parametrize(
    ("change", "cause", "advice"),
    [
        (lambda s: {"reward": float(s.group % 2)}, "3 all wrong, 3 all right", "easier"),
        (lambda s: {"reward": 1.0}, "6 all right", "harder"),
        (lambda s: {"reward": 0.0, "finish": "length"}, "all 24 samples were truncated", "max_new_tokens"),
        (
            lambda s: {"reward": 0.0, "logprobs": None, "text": "a"} | as_tokens(s.prompt, [5]),
            "identical samples",
            "temperature",
        ),
        (lambda s: {"reward": None}, "6 unscored", "reward"),
        (lambda s: {"reward": float("nan") if s.id % 2 else 0.0}, "6 non-finite", "finite reward"),
    ],
)
def test_flat_rewards_are_told_apart(arm, change, cause, advice):
    edit_samples(arm.continuous, change)
    arm.continuous.workers[0].replayed_rollouts.clear()
    result = judge_gate(arm, "mixed-reward-groups")
    assert result.status is Status.FAIL
    assert cause in result.cause
    assert advice in result.advice


@pytest.mark.parametrize(("finish", "status"), [("length", Status.UNMEASURED), ("stop", Status.PASS)])
def test_one_reward_among_truncated_responses_counts_only_if_its_own_response_ended(arm, finish, status):
    edit_samples(arm.continuous, lambda sample: {"reward": 0.0, "finish": "length"})
    edit_samples(arm.continuous, lambda sample: {} if sample.id else {"reward": 1.0, "finish": finish}, only=1)
    assert judge_gate(arm, "mixed-reward-groups").status is status


def test_a_run_that_broke_off_early_is_not_blamed_for_flat_rewards(arm):
    worker = arm.continuous.workers[0]
    first = {name: {1: getattr(worker, name)[1]} for name in ("rollouts", "trajectories", "updates", "segments")}
    arm.continuous.workers = [WorkerEvidence(0, worker.start, **first)]
    arm.continuous.outcome, arm.split, arm.resume = Outcome("broken"), PhaseEvidence("split"), PhaseEvidence("resume")
    edit_samples(arm.continuous, lambda sample: {"reward": 0.0})
    assert judge_gate(arm, "mixed-reward-groups").status is Status.UNMEASURED
    edit_update(arm.continuous, 1, tensors=lambda tensor: {"gradient_norm": float("inf"), "nonfinite": 1})
    assert statuses(arm)["finite-gradients"] is Status.FAIL


def make_unstable(arm):
    for phase, index in ((arm.split, 1), (arm.resume, 3)):
        edit_update(phase, index, tensors=lambda tensor: {"gradient_norm": tensor.gradient_norm * (1 + 1e-7)})


def test_a_nondeterministic_stack_is_unmeasured_and_its_first_stage_named(arm):
    make_unstable(arm)
    result = judge_gate(arm, "resume-recovery")
    assert result.status is Status.UNMEASURED
    assert "update 1 of the second launch, the gradient differs" in result.cause
    assert "use_deterministic_algorithms" in result.cause


def test_a_declared_nondeterministic_stack_is_still_held_to_its_schedule(arm):
    make_unstable(arm)
    arm.plan = replace(arm.plan, declared=replace(arm.declared, deterministic=False))
    assert [statuses(arm)[gate] for gate in CHAIN] == ["pass"] * 5 + ["unmeasured"] * 2
    assert judge_gate(arm, "resume-recovery").waiver == "the stack is declared nondeterministic"
    edit_update(arm.resume, 3, tensors=lambda tensor: {"lr": 0.5})
    assert "the learning rate is 0.5" in judge_gate(arm, "resume-recovery").cause


@pytest.mark.parametrize(("shift", "status"), [(5e-6, Status.PASS), (1e-3, Status.FAIL), (float("nan"), Status.FAIL)])
def test_heldout_logprobs_must_agree_within_the_tolerance(arm, shift, status):
    worker = arm.resume.workers[0]
    worker.heldout = Heldout([replace(d, logprobs=[x + shift for x in d.logprobs]) for d in worker.heldout.decodes])
    assert judge_gate(arm, "heldout-equality").status is status


def test_a_heldout_prompt_trained_on_under_another_id_is_a_leak(arm):
    leaked = arm.continuous.workers[0].heldout.decodes[0]
    edit_samples(arm.continuous, lambda sample: as_tokens(leaked.prompt_tokens, sample.completion), only=2)
    assert f"{leaked.prompt_id} was trained on" in judge_gate(arm, "heldout-equality").cause


def test_a_reward_declared_random_may_differ_after_the_restart(arm):
    edit_samples(arm.resume, lambda sample: {"reward": 1 - sample.reward})
    assert judge_gate(arm, "resume-recovery").status is Status.FAIL
    arm.plan = replace(arm.plan, declared=replace(arm.declared, reward=replace(arm.declared.reward, random=True)))
    assert judge_gate(arm, "resume-recovery").status is Status.UNMEASURED
    assert judge_gate(arm, "heldout-equality").status is Status.UNMEASURED


def test_an_export_equal_to_the_initial_model_fails_however_wide_the_tolerance(arm):
    worker = arm.resume.workers[0]
    export = worker.export
    reloaded = [first + live[len(first) :] for first, live in zip(export.initial, export.live, strict=False)]
    worker.export = replace(export, noise=10.0, reloaded=reloaded + export.live[len(reloaded) :])
    assert "matches the base model" in judge_gate(arm, "heldout-equality").cause


def test_a_reference_whose_weights_change_fails(arm):
    updates = arm.continuous.workers[0].updates
    updates[2] = replace(updates[2], state=replace(updates[2].state, reference="another"))
    assert "reference's weights changed" in judge_gate(arm, "logprob-agreement").cause


def test_a_checkpoint_that_holds_nothing_learned_proves_nothing(tmp_path):
    reward = tmp_path / "reward.py"
    reward.write_text(
        FLAT_AT_FIRST.format(flat=[row.prompt for row in load_packet(locate_packet("sums", tmp_path)).train[:2]])
    )
    quiet = ["training.prompts_per_update=1", "optimizer.weight_decay=0", "objective.kl_beta=0"]
    _, judgement = run_tiny(tmp_path, ONE_ARM, f"reward={reward}:reward", *quiet)
    assert "nothing learned" in result_of(judgement, "resume-recovery").cause
    assert judgement.verdict is Verdict.INCONCLUSIVE


def test_a_nondeterministic_stack_has_its_resumed_gradient_replayed(tmp_path):
    _, judgement = run_tiny(tmp_path, ONE_ARM, "training.deterministic=false", "training.prompts_per_update=1")
    assert result_of(judgement, "gradient-replay").measured["updates"].count(3) == 2
    assert judgement.verdict is Verdict.QUALIFIED
