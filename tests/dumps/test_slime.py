import functools
import math

import pytest
import torch

from tests.dumps.imitations import (
    FLAT,
    audit,
    convert,
    draw,
    normalise,
    outcome,
    save,
    with_status,
    write_rollout,
    write_run,
    write_v1,
    write_v2,
)

MEASURED = {"mixed-reward-groups", "nonzero-masked-advantages", "token-ledger", "logprob-agreement", "advantage-replay"}
LAYOUTS = {
    "v2": write_v2,
    "v1": write_v1,
    "tensor and pipeline": functools.partial(write_v1, tp=2, pp=2),
    "context": functools.partial(write_v1, tp=2, cp=2, pp=2),
    "context, declared": functools.partial(write_v1, cp=3, miles=True),
}


def audit_one(folder, samples, rows, write=write_v2, **options):
    write_rollout(folder, 0, samples)
    write(folder, 0, rows)
    return audit(folder, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tools", [False, True])
def test_a_healthy_run_passes_what_its_files_show_and_is_never_qualified(tmp_path, layout, tools):
    results = audit(write_run(tmp_path, range(2), train=LAYOUTS[layout], tools=tools), entropy_coef=0)
    assert with_status(results, "held") == MEASURED | {"finite-gradients"}
    assert results["all"].verdict == "inconclusive"
    assert not results["all"].broke_off
    assert results["token-ledger"].measured["rows"] == 24
    assert results["mixed-reward-groups"].measured.items() >= {"groups": 6, "mixed": 4, "mixed_required": 1}.items()
    assert results["logprob-agreement"].measured["largest_gap"] < 0.1
    assert "--resumed" in results["resume-recovery"].cause
    assert "--no-save-optim" in results["adam-state-change"].cause


def test_repeats_across_ranks_are_said_to_count_once(tmp_path):
    results = audit(write_run(tmp_path, [0], train=LAYOUTS["tensor and pipeline"]))
    assert any("36 samples are repeated across ranks" in note for note in results["all"].notes)


def test_a_parent_folder_or_other_file_names_read_alike(tmp_path):
    folder = write_run(tmp_path / "job" / "details", [0])
    (folder / "rollout_data" / "0.pt").rename(folder / "first.dump")
    save({"rollout_id": 0, "samples": draw(0, FLAT)}, folder / "rollout_data" / "eval_0.pt")
    assert with_status(audit(tmp_path), "held") == MEASURED


def test_rollouts_alone_show_mixed_groups_and_name_the_flags_for_the_rest(tmp_path):
    results = audit(write_run(tmp_path) / "rollout_data")
    assert with_status(results, "held") == {"mixed-reward-groups"}
    assert "--save-debug-train-data" in results["nonzero-masked-advantages"].cause
    assert "--ci-save-grad-norm" in results["finite-gradients"].cause


@pytest.mark.parametrize("layout", ["v1", "v2"])
def test_train_dumps_alone_show_their_groups_but_not_the_sampled_tokens(tmp_path, layout):
    results = audit(write_run(tmp_path, train=LAYOUTS[layout]) / "train_data")
    assert with_status(results, "held") == MEASURED - {"token-ledger"}


def test_train_dumps_whose_groups_cannot_be_told_need_their_size(tmp_path):
    samples = draw(0)
    write_v1(tmp_path, 0, convert(samples, normalise(samples, centre=False)))
    assert "--n-samples-per-prompt" in audit(tmp_path)["mixed-reward-groups"].cause
    assert audit(tmp_path, samples_per_prompt=4)["mixed-reward-groups"].measured["mixed"] == 2


@pytest.mark.parametrize("part", ["", "rollout_data", "train_data"])
def test_the_advantage_that_rounding_gives_a_flat_group_is_no_signal(tmp_path, part):
    assert max(map(abs, normalise(draw(0, FLAT)))) > 0.01
    results = audit(write_run(tmp_path, rewards=FLAT, train=write_v1) / part)
    assert with_status(results, "fail") == {"mixed-reward-groups"}
    assert results["advantage-replay"].status == "unmeasured"


def test_that_residue_beside_a_mixed_group_is_no_fault(tmp_path):
    results = audit(write_run(tmp_path, rewards=[*FLAT, [0.0, 1.0] * 4]))
    assert with_status(results, "held") == MEASURED


@pytest.mark.parametrize("part", ["", "rollout_data", "train_data"])
def test_advantages_only_on_removed_samples_fail(tmp_path, part):
    samples = draw(0, [[0.0, 1.0] * 4, [0.7] * 8])
    for sample in samples[:8]:
        sample["remove_sample"] = True
    audit_one(tmp_path, samples, convert(samples))
    assert with_status(audit(tmp_path / part), "fail") == {"nonzero-masked-advantages"}


@pytest.mark.parametrize(
    ("norm", "words"), [(math.nan, "non-finite"), (torch.tensor(math.inf), "non-finite"), (0.0, "zero")]
)
@pytest.mark.parametrize("alone", [False, True])
def test_a_bad_gradient_norm_fails(tmp_path, norm, words, alone):
    save(norm, tmp_path / "grad-actor-0-0.pt")
    results = audit(tmp_path if alone else write_run(tmp_path, norm=norm))
    assert with_status(results, "fail") == {"finite-gradients"}
    assert words in results["finite-gradients"].cause


def test_a_norm_that_another_term_could_have_made_does_not_pass(tmp_path):
    save(0.5, tmp_path / "norms" / "0" / "0.pt")
    save(0.0, tmp_path / "norms" / "1" / "0.pt")
    assert audit(tmp_path, kl_loss_coef=0, entropy_coef=0)["finite-gradients"].status == "unmeasured"
    samples = draw(0)
    results = audit_one(tmp_path, samples, convert(samples, reference=True), entropy_coef=0)
    assert "--kl-loss-coef 0" in results["finite-gradients"].cause
    assert audit(tmp_path, kl_loss_coef=0)["finite-gradients"].status == "unmeasured"
    assert outcome(audit(tmp_path, kl_loss_coef=0, entropy_coef=0)["finite-gradients"]) == "held"


def test_a_norm_that_was_not_saved_is_not_zero_and_a_critic_s_is_not_the_actor_s(tmp_path):
    write_run(tmp_path, [0], norm=None)
    write_run(tmp_path, [1], rewards=FLAT, norm=0.2)
    save(1.0, tmp_path / "grad-critic-0-0.pt")
    assert audit(tmp_path, entropy_coef=0)["finite-gradients"].status == "unmeasured"


@pytest.mark.parametrize(
    ("normalising", "whiten", "option", "flag"),
    [
        ({"scale": False}, False, "disable_std_normalization", "--disable-grpo-std-normalization"),
        ({"centre": False}, False, "disable_rewards_normalization", "--disable-rewards-normalization"),
        ({}, True, "normalize_advantages", "--normalize-advantages"),
    ],
)
def test_an_advantage_flag_is_asked_for_and_then_held_to(tmp_path, normalising, whiten, option, flag):
    samples = draw(0, tools=True)
    found = audit_one(tmp_path, samples, convert(samples, normalise(samples, **normalising), whiten))[
        "advantage-replay"
    ]
    assert (found.status, flag in found.cause) == ("unmeasured", True)
    assert outcome(audit(tmp_path, **{option: True})["advantage-replay"]) == "held"
    found = audit(tmp_path, estimator="grpo")["advantage-replay"]
    assert (found.status, flag in found.cause) == ("fail", True)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda samples: [-value for value in normalise(samples)], "sign is flipped"),
        (lambda samples: normalise(samples, key="label"), "the whole batch"),
        (lambda samples: normalise(samples)[::-1], "other rows"),
    ],
)
def test_advantages_that_no_flag_or_hook_would_give_fail(tmp_path, fault, words):
    samples = draw(0)
    results = audit_one(tmp_path, samples, convert(samples, fault(samples)), write_v1)
    assert with_status(results, "fail") == {"advantage-replay"}
    assert words in results["advantage-replay"].cause


def test_advantages_that_a_hook_may_have_made_fail_only_once_none_is_declared(tmp_path):
    samples = draw(0)
    hooked = normalise([sample | {"reward": sample["reward"] - sample["response_length"] / 99} for sample in samples])
    assert "hook" in audit_one(tmp_path, samples, convert(samples, hooked))["advantage-replay"].cause
    statuses = [audit(tmp_path, estimator=name)["advantage-replay"].status for name in (None, "custom", "grpo")]
    assert statuses == ["unmeasured", "unmeasured", "fail"]


def test_the_parts_of_an_episode_may_count_once(tmp_path):
    samples = draw(0, [[1.0, 1.0, 0.0, 0.5]])
    for sample, episode in zip(samples, [0, 0, 1, 2], strict=True):
        sample.update(rollout_id=episode, index=episode)
    once = normalise(samples[1:])
    assert with_status(audit_one(tmp_path, samples, convert(samples, once[:1] + once), write_v1), "held") == MEASURED


def test_a_critic_needs_no_mixed_groups(tmp_path):
    samples = draw(0, [[1.0], [0.0], [1.0]])
    rows = convert(samples, [1.0, 0.0, 1.0])
    for row in rows:
        row.update(advantages=row["log_probs"] + 1, values=row["log_probs"])
    results = audit_one(tmp_path, samples, rows)
    assert with_status(results, "held") == {"nonzero-masked-advantages", "token-ledger", "logprob-agreement"}
    assert not results["all"].failures


def _set(key, at, value):
    return lambda row: row[key].__setitem__(at, value)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (_set("tokens", -2, 2), "differ from the sampled ids"),
        (_set("loss_masks", 4, 1), "1 tool tokens, or others that the rollout masks, at the completion's positions 4"),
        (_set("loss_masks", -1, 0), "stopping is never trained"),
        (lambda row: row.update(log_probs=row["log_probs"][1:]), "items of `log_probs`"),
    ],
)
def test_tokens_that_change_on_their_way_to_the_loss_fail(tmp_path, change, words):
    samples = draw(0, tools=True)
    rows = convert(samples)
    change(rows[5])
    results = audit_one(tmp_path, samples, rows)
    assert with_status(results, "fail") == {"token-ledger"}
    assert words in results["token-ledger"].cause


@pytest.mark.parametrize(
    ("noise", "steps", "options", "status"),
    [
        (0.04, 1, {}, "held"),
        (0.15, 1, {}, "unmeasured"),
        (0.15, 1, {"logprob_tolerance": 0.2}, "held"),
        (0.15, 1, {"logprob_tolerance": 0.1}, "fail"),
        (0.8, 1, {}, "fail"),
        (0.8, 2, {}, "unmeasured"),
    ],
)
def test_an_engine_s_noise_is_told_from_a_fault(tmp_path, noise, steps, options, status):
    samples = draw(0)
    write = functools.partial(write_v2, steps=steps)
    results = audit_one(tmp_path, samples, convert(samples, noise=noise), write, **options)
    assert outcome(results["logprob-agreement"]) == status


def test_shifted_log_probabilities_are_named_and_placeholders_are_not_compared(tmp_path):
    samples = draw(0)
    rows = [row | {"log_probs": row["log_probs"].roll(1)} for row in convert(samples)]
    assert "one position late" in audit_one(tmp_path, samples, rows)["logprob-agreement"].cause
    blank = [sample | {"rollout_log_probs": [0.0] * sample["response_length"]} for sample in samples]
    assert audit_one(tmp_path, blank, convert(blank, noise=0))["logprob-agreement"].status == "unmeasured"


def test_slices_of_a_missing_context_rank_are_left_out_and_not_misread(tmp_path):
    write_run(tmp_path, [0], train=functools.partial(write_v1, dp=1, cp=2))
    (tmp_path / "train_data" / "0_0.pt").unlink()
    results = audit(tmp_path)
    assert not results["all"].failures
    assert any("context-parallel slices" in note for note in results["all"].notes)
