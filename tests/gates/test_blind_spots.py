"""Ways in which a check could turn itself off, widen itself or compare nothing, on sound evidence with one change."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rlqual.capture.probes import StepProbe
from rlqual.evidence import read_run
from rlqual.evidence.records import SamplerReport
from rlqual.gates.case import Failed, Place
from rlqual.gates.judgement import judge, judge_arm, judge_gate
from rlqual.gates.result import Status
from rlqual.gates.table import GATES
from tests.gates.editing import declare, edit_record, edit_samples, edit_update
from tests.support.stored import stored_run
from tests.trainer.support import tiny_arm, train

PASS, FAIL, UNMEASURED = Status.PASS, Status.FAIL, Status.UNMEASURED
LIMITS = {
    "residual": "tolerance",
    "largest_gap": "tolerance",
    "largest_error_ulps": "ulps_allowed",
    "signed_mean_ulps": "signed_mean_allowed",
    "draw_bias": "draw_bias_limit",
}


@pytest.fixture
def bfloat16():
    return read_run(stored_run("bfloat16")).arms[0]


@pytest.fixture
def two_ranks():
    return read_run(stored_run("two-ranks")).arms[0]


def expect(arm, gate, status, *words):
    result = judge_gate(arm, gate)
    assert (result.status, result.own_error, result.waiver) == (status, False, ""), result.cause
    assert all(word in result.cause for word in words), result.cause
    return result


def first(arm):
    return arm.continuous.workers[0]


def scale_gradient(arm, update, factor, tensor=None):
    probes = first(arm).probes[update]
    chosen = np.ones(len(probes.tensor), bool) if tensor is None else probes.tensor == tensor
    edit_record(first(arm).probes, update, gradient=np.where(chosen, factor, 1) * probes.gradient)


def smallest_tensor(arm, update):
    norms = [tensor.gradient_norm for tensor in first(arm).updates[update].tensors]
    return norms.index(min(filter(None, norms)))


def test_a_pass_has_no_value_above_its_tolerance_and_says_how_much_it_compared(arm, bfloat16, two_ranks):
    for result in (
        r for evidence in (arm, bfloat16, two_ranks) for r in judge_arm(evidence) if r.gate != "convergence"
    ):
        measured = result.measured
        assert result.status is PASS
        assert any(0 < counts["compared"] <= counts["recorded"] for counts in measured["coverage"].values()), (
            result.gate
        )
        for name, value in measured.items():
            limit = measured.get(
                LIMITS.get(name) or name.replace("_gap", "_tolerance").replace("_residual", "_tolerance")
            )
            assert not isinstance(limit, float) or value <= limit, (result.gate, name)


def test_the_replays_share_is_in_the_result(arm):
    drawn = sum(len(sample.sampled) for timeline in arm.timelines for b in timeline.batches for sample in b.samples)
    seen = sum(len(sample.logprobs) for one in first(arm).replayed_rollouts.values() for sample in one.samples)
    coverage = judge_gate(arm, "logprob-agreement").measured["coverage"]
    assert coverage["sampled tokens"] == {"compared": seen, "recorded": drawn}
    assert seen < drawn


@pytest.mark.parametrize(("factor", "status"), [(-1, FAIL), (1, UNMEASURED)])
def test_a_noisy_update_is_not_dropped(arm, factor, status):
    edit_record(first(arm).replayed_updates, 3, gradient_noise=0.03)
    scale_gradient(arm, 3, factor)
    expect(arm, "gradient-replay", status, "update 3")


@pytest.mark.parametrize(
    ("noise", "factor", "status"), [(0.12, 1, PASS), (0.12, 1.7, UNMEASURED), (0.2, 1, UNMEASURED)]
)
def test_noise_in_bfloat16_widens_no_tolerance_past_half_the_gradient(bfloat16, noise, factor, status):
    for update in first(bfloat16).replayed_updates:
        edit_record(first(bfloat16).replayed_updates, update, gradient_noise=noise)
    scale_gradient(bfloat16, 3, factor)
    assert expect(bfloat16, "gradient-replay", status).measured["tolerance"] == 0.5


def test_an_update_without_a_reference_is_not_dropped(arm):
    edit_update(arm.continuous, 3, rows=lambda row: {"ref_logprobs": None})
    expect(arm, "gradient-replay", UNMEASURED, "KL term")
    expect(arm, "logprob-agreement", UNMEASURED, "KL reference")


@pytest.mark.parametrize(("factor", "status"), [(-1, FAIL), (0, FAIL), (1.9, UNMEASURED)])
def test_one_tensor_in_bfloat16(bfloat16, factor, status):
    edit_record(first(bfloat16).replayed_updates, 3, gradient_noise=0.05)  # as on SmolLM2: a tolerance of 0.3
    tensor = smallest_tensor(bfloat16, 3)
    scale_gradient(bfloat16, 3, factor, tensor)
    expect(bfloat16, "gradient-replay", status, first(bfloat16).updates[3].tensors[tensor].name)


def test_wrong_slopes_are_not_overruled_in_silence(arm):
    edit_update(arm.continuous, 2, rows=lambda row: {"slopes": [[s * (1 + row.sample % 2) for s in row.slopes[0]]]})
    expect(arm, "gradient-replay", UNMEASURED, "another way")


def to_bfloat16(values):
    return (np.array(values, np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32).tolist()


@pytest.mark.parametrize(("wrong", "status"), [(False, PASS), (True, FAIL)])
def test_slopes_are_judged_in_16_bits_too(arm, wrong, status):
    def narrowed(row):
        slopes = np.array(row.slopes[0]) / (len(row.trained) if wrong else 1)
        return {"logprobs": to_bfloat16(row.logprobs), "slopes": [to_bfloat16(slopes)]}

    edit_update(arm.split, 1, rows=narrowed)  # no replay here, so only the slopes can tell
    expect(arm, "gradient-replay", status, *["sample_mean"] * wrong)


@pytest.mark.parametrize("blank", [{"slopes": None}, {"logprobs": None, "slopes": None}])
def test_slopes_that_were_not_recorded(arm, blank):
    edit_update(arm.continuous, 2, rows=lambda row: blank)
    assert expect(arm, "gradient-replay", UNMEASURED, "slopes were not recorded").measured["tolerance"] < 1e-3


def test_a_wrong_gradient_fails_without_log_probabilities_too(arm):
    edit_update(arm.continuous, 2, rows=lambda row: {"logprobs": None, "slopes": None})
    scale_gradient(arm, 2, 1.005)
    expect(arm, "gradient-replay", FAIL, "update 2")


def test_replays_of_unequal_columns(two_ranks):
    gradients = two_ranks.continuous.workers[1].row_gradients
    edit_record(gradients, 2, columns=gradients[2].columns[::-1])
    expect(two_ranks, "gradient-replay", UNMEASURED, "update 2")


def shift_sampler(arm, nats, rollout=None):
    edit_samples(arm.continuous, lambda sample: {"logprobs": [value - nats for value in sample.logprobs]}, only=rollout)


def test_dropout_does_not_turn_the_sampler_off(arm):
    declare(arm, model={"dropout": True})
    shift_sampler(arm, 5)
    expect(arm, "logprob-agreement", UNMEASURED, "ropout")
    for index, replayed in first(arm).replayed_rollouts.items():
        samples = [replace(seen, with_dropout=seen.logprobs + 0.05) for seen in replayed.samples]
        edit_record(first(arm).replayed_rollouts, index, samples=samples)
    expect(arm, "logprob-agreement", FAIL, "up to 5 nats")


def test_a_lag_does_not_turn_the_sampler_off(tmp_path):
    lagged = tiny_arm(training={"replay": True, "prompts_per_update": 1}, sampling={"lag": 1, "top_k": 20})
    arm = train(tmp_path, lagged, ["continuous"])
    assert first(arm).rollouts[3].policy_version == 1
    coverage = expect(arm, "logprob-agreement", PASS).measured["coverage"]["sampled tokens"]
    assert coverage["compared"] == coverage["recorded"]
    shift_sampler(arm, 0.01, rollout=3)
    expect(arm, "logprob-agreement", FAIL, "rollout 3")


def test_a_filter_without_a_reference(arm):
    declare(arm, sampling={"other_filters": ["min_p"]})
    expect(arm, "logprob-agreement", UNMEASURED, "min_p")


def test_a_filter_does_not_turn_the_on_policy_check_off(arm):
    declare(arm, sampling={"top_p": 0.999999})
    edit_samples(arm.resume, lambda sample: {"logprobs": [value - 1 for value in sample.logprobs]})
    expect(arm, "logprob-agreement", FAIL, "resume phase", "sampler and trainer differ")


def test_a_replayed_resume_is_compared(arm):
    replayed = first(arm).replayed_updates[3]
    rows = [replace(row, logprobs=row.logprobs - 1) for row in replayed.rows]
    arm.resume.workers[0].replayed_updates[3] = replace(replayed, rows=rows)
    expect(arm, "logprob-agreement", FAIL, "resume phase", "trainer's")


@pytest.mark.parametrize("objective", [{"name": "rltt"}, {"score_centering": "tis"}])
def test_old_log_probabilities_count_under_any_objective(arm, objective):
    declare(arm, objective=objective)
    edit_update(arm.continuous, 2, rows=lambda row: {"old_logprobs": [value - 1 for value in row.logprobs]})
    expect(arm, "logprob-agreement", FAIL, "old log-probabilities")


def test_one_updates_noise_widens_no_other_tolerance(arm):
    edit_record(first(arm).replayed_updates, 3, logprob_noise=0.1)
    shift_sampler(arm, 0.3, rollout=1)
    expect(arm, "logprob-agreement", FAIL, "rollout 1")


def test_a_wide_tolerance_for_the_worst_token_is_none_for_all_of_them(bfloat16):
    shift_sampler(bfloat16, 0.5 * judge_gate(bfloat16, "logprob-agreement").measured["sampler_tolerance"], rollout=1)
    expect(bfloat16, "logprob-agreement", FAIL, "on average")


def test_draws_that_cannot_be_tested(arm):
    replayed = first(arm).replayed_rollouts[1]
    samples = [replace(seen, ranks=seen.ranks * np.nan) for seen in replayed.samples]
    edit_record(first(arm).replayed_rollouts, 1, samples=samples)
    expect(arm, "logprob-agreement", UNMEASURED, "drawn as often")


def test_a_rollout_without_a_report(arm):
    edit_record(first(arm).rollouts, 2, sampler=None)
    expect(arm, "sampler-weights", UNMEASURED, "rollout 2")
    expect(arm, "effective-config", UNMEASURED, "sampler's own settings")


@pytest.mark.parametrize("mark", [None, "bfloat16:00"])
def test_a_frozen_tensor_of_another_name_or_dtype(bfloat16, mark):
    report = first(bfloat16).rollouts[2].sampler
    marks = {name: held for name, held in (report.fingerprints | {"model.norm.weight": mark}).items() if held}
    marks = {name: held for name, held in marks.items() if mark or not name.endswith("model.norm.weight")}
    marks |= {name: mark for name in marks if mark and name.endswith("model.norm.weight")}
    edit_record(first(bfloat16).rollouts, 2, sampler=replace(report, fingerprints=marks))
    expect(bfloat16, "sampler-weights", UNMEASURED, "model.norm.weight")


def test_a_later_generate_call_with_stale_weights(arm):
    rollouts = first(arm).rollouts
    stale = SamplerReport(rollouts[1].sampler.fingerprints, rollouts[1].sampler.ran)
    edit_record(rollouts, 2, sampler=replace(rollouts[2].sampler, later=[stale]))
    expect(arm, "sampler-weights", FAIL, "of step 0")


def test_missing_states_are_no_equal_replicas(two_ranks):
    for worker in two_ranks.continuous.workers:
        edit_record(worker.updates, 3, state=None)
    for gate in ("sampler-weights", "update-replay", "resume-recovery"):
        expect(two_ranks, gate, UNMEASURED, "not recorded")


def test_an_update_without_probes(arm):
    del arm.resume.workers[0].probes[3]
    for gate in ("update-replay", "resume-recovery"):
        expect(arm, gate, UNMEASURED, "not recorded")


def test_tokens_that_are_the_trainers_own_copy(arm):
    edit_samples(arm.continuous, lambda sample: {"second_hand": True}, only=2)
    expect(arm, "token-ledger", UNMEASURED, "trainer's copy")


def test_a_lost_end_token_with_no_length_limit(arm):
    declare(arm, sampling={"max_new_tokens": None})
    expect(arm, "token-ledger", UNMEASURED, "pass for truncated")


def test_one_missing_advantage(arm):
    edit_samples(arm.continuous, lambda sample: {} if sample.id else {"advantage": None}, only=2)
    expect(arm, "advantage-replay", UNMEASURED, "Rollout 2")


def test_advantages_whose_way_to_the_loss_is_unseen(arm):
    edit_update(arm.continuous, 2, rows=lambda row: {"advantage": None})
    expect(arm, "advantage-replay", PASS)  # the slopes show them
    edit_update(arm.continuous, 2, rows=lambda row: {"slopes": None})
    expect(arm, "advantage-replay", UNMEASURED, "reach the loss")


@pytest.mark.parametrize(
    ("reward", "advantage", "status"),
    [(1.0, lambda _: 0.4, FAIL), (0.7, lambda id: 0.2 * (id % 2), FAIL), (0.7, lambda _: 0.056, PASS)],
)
def test_a_flat_groups_advantage(arm, reward, advantage, status):
    edit_samples(arm.continuous, lambda sample: {"reward": reward, "advantage": advantage(sample.id)}, only=2)
    edit_update(arm.continuous, 2, rows=lambda row: {"advantage": advantage(row.sample)})
    result = expect(arm, "advantage-replay", status)
    if status is PASS:
        assert 0.056 == result.measured["flat_group_gap"] < result.measured["flat_group_tolerance"]
        assert [warning.about for warning in result.warnings] == ["advantages"]


def test_a_batch_that_was_not_scored_again(arm):
    arm.resume.workers[0].replayed_rewards = None
    expect(arm, "reward-replay", UNMEASURED, "rollout 3")


def test_undeclared_settings_are_not_counted_as_compared(arm):
    whole = judge_gate(arm, "effective-config").measured["settings"]
    declare(arm, optimizer={"betas": None, "eps": None})
    measured = expect(arm, "effective-config", PASS).measured
    assert (measured["settings"], measured["inferred"]["optimizer.eps"]) == (whole - 2, 1e-8)


def test_an_undeclared_rate(arm):
    declare(arm, optimizer={"lr": None})
    expect(arm, "update-replay", UNMEASURED, "rate that it used")


def test_no_signed_mean_is_reported_that_was_not_measured(arm):
    assert judge_gate(arm, "update-replay").measured.get("signed_mean_ulps") != 0.0


@pytest.mark.parametrize("gate", ["logprob-agreement", "gradient-replay"])
def test_an_unknown_dtype_gets_no_allowance(arm, gate):
    declare(arm, model={"dtype": "float8_e4m3fn"})
    expect(arm, gate, UNMEASURED, "float8_e4m3fn")


@pytest.mark.parametrize("gate", ["adam-state-change", "update-replay"])
def test_moments_that_were_not_read(arm, gate):
    edit_update(arm.continuous, 2, tensors=lambda tensor: {"moments_read": False})
    expect(arm, gate, UNMEASURED, "form that is not recorded")


@pytest.mark.parametrize("slot", [None, torch.zeros(3), torch.zeros(2, 2, dtype=torch.uint8)])
def test_a_slot_of_another_key_size_or_kind_is_not_taken_for_zeros(slot):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    probe = StepProbe(dict(model.named_parameters()), optimizer, {"weight": np.arange(4), "bias": np.arange(2)})
    optimizer.step()
    optimizer.state[model.weight]["exp_avg"] = slot
    assert [tensor.moments_read for tensor in probe.after_step()[0]] == [False, True]


def test_a_repeated_prompt_does_not_turn_the_shuffle_check_off(arm):
    rows = arm.declared.data.prompt_ids
    declare(arm, data={"shuffle": True, "prompt_ids": [*rows, *map(str, range(100)), "0"]})
    expect(arm, "data-ledger", FAIL, "replays the stored order")


def test_rows_that_are_not_known(arm):
    declare(arm, data={"prompt_ids": None})
    expect(arm, "data-ledger", UNMEASURED, "training rows")


def test_workers_whose_streams_are_not_known(two_ranks):
    for phase in two_ranks.phases:
        edit_samples(phase, lambda sample: {"stream": None})
    assert "same random state" in expect(two_ranks, "data-ledger", PASS).warnings[0].text
    for worker in two_ranks.continuous.workers:
        worker.start = replace(worker.start, state=replace(worker.start.state, parts={}))
    expect(two_ranks, "data-ledger", UNMEASURED, "may share one")


def test_a_schedule_that_differs_before_the_split_is_not_forgotten(arm):
    declare(arm, deterministic=False)
    edit_update(arm.split, 1, tensors=lambda tensor: {"gradient_norm": 2 * tensor.gradient_norm})
    edit_update(arm.split, 2, tensors=lambda tensor: {"lr": 0.5})
    expect(arm, "resume-recovery", UNMEASURED, "differ in their schedule")


def test_an_export_whose_own_dtype_would_hide_the_update(arm):
    worker = arm.resume.workers[0]
    export = worker.export
    moved = max(
        abs(a - b)
        for one, other in zip(export.live, export.initial, strict=False)
        for a, b in zip(one, other, strict=False)
    )
    rounded = [[value + 0.9 * moved for value in scores] for scores in export.live]
    worker.export = replace(export, dtype="bfloat16", noise=moved / 6, reloaded=rounded)
    expect(arm, "heldout-equality", UNMEASURED, "export in float32")


def test_a_gate_lists_every_mismatch_and_an_echo_names_its_root(arm):
    declare(arm, sampling={"top_k": 5}, optimizer={"eps": 1e-3})
    results = {result.gate: result for result in judge_arm(arm)}
    assert "top_k: declared 5" in results["effective-config"].cause
    assert "epsilon): declared 0.001" in results["effective-config"].cause
    assert results["update-replay"].explained_by == "effective-config"
    assert "The earlier failure of effective-config explains this" in results["update-replay"].cause
    assert results["effective-config"].explained_by is None


def test_an_unrelated_failure_is_no_echo(arm):
    declare(arm, sampling={"max_new_tokens": 13}, optimizer={"clip_norm": 1e-3})
    edit_record(vars(first(arm)), "start", settings=first(arm).start.settings | {"optimizer.clip_norm": 1e-3})
    for phase in (arm.split, arm.resume):
        edit_record(vars(phase.workers[0]), "start", settings=first(arm).start.settings)
    results = {result.gate: result for result in judge_arm(arm)}
    assert (results["effective-config"].status, results["update-replay"].status) == (FAIL, FAIL)
    assert results["update-replay"].explained_by is None


def test_a_wrong_gradient_on_one_rank_is_no_undeclared_entropy(two_ranks):
    declare(two_ranks, left_out=["objective.entropy_coef"])
    for worker in two_ranks.continuous.workers:
        edit_record(worker.row_gradients, 2, entropy=worker.row_gradients[2].kl)
    probes = two_ranks.continuous.workers[1].probes
    edit_record(probes, 2, gradient=2 * probes[2].gradient)
    expect(two_ranks, "gradient-replay", FAIL, "2 times the size")


def test_an_accepted_failure_does_not_hide_a_crash(healthy_folder, monkeypatch):
    def gate(case):
        with case.check("first"):
            raise Failed(Place(), "wrong", "")
        raise KeyError

    monkeypatch.setitem(GATES, "token-ledger", replace(GATES["token-ledger"], checks=[gate]))
    run = read_run(healthy_folder)
    run.arms[0].plan.waivers.accept["token-ledger"] = "known"
    assert judge(run).verdict == "inconclusive"


def test_a_crash_in_a_gate_is_ours_and_cannot_be_waived(healthy_folder, monkeypatch):
    monkeypatch.setitem(GATES, "token-ledger", replace(GATES["token-ledger"], checks=[lambda case: [][0]]))
    run = read_run(healthy_folder)
    run.arms[0].plan.waivers.allow_unmeasured.append("token-ledger")
    judgement = judge(run)
    assert (judgement.verdict, judgement.waived) == ("inconclusive", {})
    assert "IndexError" in judgement.broke_off[0]
    assert "a bug in rlqual" in judgement.broke_off[0]


def test_without_a_replay_sampler_and_trainer_are_still_compared(arm):
    for worker in (worker for phase in arm.phases for worker in phase.workers):
        worker.replayed_rollouts, worker.replayed_updates = {}, {}
    assert expect(arm, "logprob-agreement", UNMEASURED, "not replayed").measured["weaker_form_held"]
    edit_samples(arm.continuous, lambda sample: {"logprobs": [value - 2 for value in sample.logprobs]}, only=2)
    assert "weaker_form_held" not in expect(arm, "logprob-agreement", FAIL, "update 2", "differ by 2 nats").measured
