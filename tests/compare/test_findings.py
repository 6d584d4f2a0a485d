import math

import pytest

from rlqual.errors import InputError
from tests.compare import logs
from tests.compare.logs import changed, report_of


def other_verl(changes, **more):
    return logs.verl(changed(logs.VERL, changes), pid=101, **more)


def test_frameworks_agree_by_meaning(tmp_path):
    found = report_of(tmp_path, logs.verl(), logs.skyrl(), logs.slime(), logs.nemo(), logs.wandb())
    assert found["differences"] == found["confounding_keys"] == ["framework"]
    assert found["launches"][0]["meanings"] == {
        "prompts_per_step": 16,
        "samples_per_prompt": 8,
        "samples_per_update": 64,
        "learning_rate": 1e-6,
        "aggregation": "mean over tokens",
        "kl_in_loss": 0.001,
        "kl_in_reward": 0,
        "temperature": 1.0,
        "response_tokens": 1024,
        "seed": 42,
    }


@pytest.mark.parametrize(
    ("other", "meanings"),
    [
        (logs.skyrl(changed(logs.SKYRL, {"trainer.algorithm.use_kl_loss": False})), ["kl_in_loss"]),
        (logs.skyrl(changed(logs.SKYRL, {"trainer.policy_mini_batch_size": 64})), ["samples_per_update"]),
        (logs.slime(logs.SLIME | {"calculate_per_token_loss": False}), ["aggregation"]),
        (logs.nemo(changed(logs.NEMO, {"policy.megatron_cfg.enabled": True})), ["learning_rate"]),
        (logs.nemo(changed(logs.NEMO, {"loss_fn.use_kl_in_reward": True})), ["kl_in_loss", "kl_in_reward"]),
        (logs.wandb(logs.TRL | {"loss_type": "bnpo"}), ["aggregation"]),
    ],
)
def test_a_difference_in_meaning_is_found(tmp_path, other, meanings):
    assert report_of(tmp_path, logs.verl(), other, intended=["framework"])["confounding_keys"] == meanings


def test_across_frameworks_a_missing_switch_is_unknown_and_a_match_is_not_claimed(tmp_path):
    old = logs.verl(changed(logs.VERL, {"algorithm": {"kl_ctrl": {"kl_coef": 0.01}}}))
    found = report_of(tmp_path, old, logs.skyrl(), intended=["framework"])
    assert (found["unknown_keys"], found["confounding_keys"]) == (["kl_in_reward"], [])
    assert report_of(tmp_path, logs.verl(), logs.skyrl(), intended=["framework"])["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    "name", ["actor_rollout_ref.actor.optim.lr", "actor_rollout_ref.actor", "*.lr", "learning_rate"]
)
def test_ways_to_name_an_intended_key(tmp_path, name):
    other = other_verl({"actor_rollout_ref.actor.optim.lr": 2e-6, "trainer.default_local_dir": "ckpt/b"})
    found = report_of(tmp_path, logs.verl(), other, intended=[name])
    assert (found["verdict"], found["label_keys"]) == ("controlled", ["trainer.default_local_dir"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intended": ["lr"]}, "full dotted key.*critic.optim.lr"),
        ({"intended": ["data.train_batch"]}, "Did you mean `data.train_batch_size`"),
        ({"metrics": ["actor/gradnorm"]}, "Did you mean `actor/grad_norm`"),
        ({"window": 0}, "--window 0"),
    ],
)
def test_an_option_that_fits_nothing_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        report_of(tmp_path, logs.verl(), other_verl({}), **options)


def test_a_path_that_is_read_from_is_no_label_unless_called_one(tmp_path):
    both = logs.verl(), other_verl({"data.train_files": "other.parquet"})
    assert report_of(tmp_path, *both)["verdict"] == "confounded"
    assert report_of(tmp_path, *both, labels=["data.train_files"])["verdict"] == "controlled"


def test_a_count_confounds_unless_an_intended_setting_accounts_for_it(tmp_path):
    def shorter(changes):
        return [line.replace("dataloader: 29", "dataloader: 14") for line in other_verl(changes)]

    size = "data.train_batch_size"
    assert report_of(tmp_path, logs.verl(), shorter({size: 32}), intended=[size])["verdict"] == "controlled"
    found = report_of(tmp_path, logs.verl(), shorter({"data.seed": 1}), intended=["data.seed"])
    assert found["confounding_keys"] == ["train_dataloader_length"]


def test_commands_that_agree_show_no_match(tmp_path):
    found = report_of(tmp_path, logs.COMMAND, [*logs.COMMAND, "later"])
    assert (found["verdict"], found["confounding_keys"]) == ("inconclusive", [])
    assert found["launches"][0]["unknown"]["actor_rollout_ref.model.path"] == "$MODEL_PATH/x"


def test_an_intended_difference_that_is_not_there_is_pointed_out(tmp_path):
    found = report_of(tmp_path, logs.verl(), other_verl({}), intended=["data.seed"])
    assert "No difference shows in data.seed, where one was intended." in found["conclusion"]


def moving(numbers):
    return [(number, 1 + index, index / 8) for index, number in enumerate(numbers)]


@pytest.mark.parametrize("write", [logs.verl, logs.skyrl, logs.slime, logs.trainer_state])
@pytest.mark.parametrize(
    ("curve", "kinds"),
    [
        (moving([0, 1, 2]), []),
        ([(1, 0.0, 0.1), (2, 0.5, 0.1), (3, 0.0, 0.2)], []),
        ([(1, 0.5, 0.1), (2, math.nan, 0.2), (3, math.inf, 0.3)], ["non-finite-gradient-norm"]),
        ([(1, 0.0, 0.1), (2, 0.0, 0.2)], ["zero-gradient-norm"]),
        ([(1, 0.5, 1.0), (2, 0.4, 1.0), (3, 0.3, 1.0)], ["flat-reward"]),
        (moving([1, 2, 3, 2, 3, 4]), ["repeated-steps"]),
        (moving([1, 2, 2, 3]), ["repeated-steps"]),
        (moving([1, 2, 3, 7, 8]), ["skipped-steps"]),
    ],
)
def test_warnings(tmp_path, write, curve, kinds):
    (launch,) = report_of(tmp_path, write(curve=curve))["launches"]
    assert [warning["kind"] for warning in launch["warnings"]] == kinds


@pytest.mark.parametrize(("norm", "kind"), [("nan", "non-finite"), ("0.000", "zero")])
def test_the_critics_gradient_norm_is_watched_too(tmp_path, norm, kind):
    lines = [line.replace(" - actor/", f" - critic/grad_norm:{norm} - actor/") for line in logs.verl()]
    (launch,) = report_of(tmp_path, lines)["launches"]
    assert [warning["kind"] for warning in launch["warnings"]] == [f"{kind}-critic-gradient-norm"]


def test_a_long_curve_keeps_its_windows_and_its_first_trouble(tmp_path):
    curve = [(n, math.inf if n in (400, 600) else n, 1) for n in range(1, 1001) if n != 257]
    (launch,) = report_of(tmp_path, logs.verl(curve=curve), window=300)["launches"]
    norm = launch["windows"]["gradient norm"]
    assert (norm["first"]["steps"], norm["last"]["steps"], norm["last"]["mean"]) == ([1, 301], [701, 1000], 850.5)
    assert [warning["message"] for warning in launch["warnings"]] == [
        "the gradient norm (actor/grad_norm) is non-finite in 2 of 999 steps, first inf at step 400",
        "the reward (critic/score/mean) is flat: 1 in all 999 steps",
        "steps are skipped: 256 is followed by 258",
    ]


def test_logging_every_tenth_step_skips_none(tmp_path):
    for lines in (logs.trainer_state(moving([1, 10, 20, 25]), 10), logs.verl(curve=moving([10, 20, 30]))):
        assert report_of(tmp_path, lines)["launches"][0]["warnings"] == []


@pytest.mark.parametrize(("start", "kinds"), [(4, []), (3, ["repeated-steps"]), (6, ["skipped-steps"])])
def test_steps_after_a_restart(tmp_path, start, kinds):
    resumed = other_verl({}, curve=moving([start, start + 1]))
    resumed.insert(-2, f"(TaskRunner pid=101) step:{start - 1} - val/score:0.5")
    launches = report_of(tmp_path, logs.verl() + resumed)["launches"]
    assert [warning["kind"] for warning in launches[1]["warnings"]] == kinds


def test_windows_are_means_that_do_not_overlap(tmp_path):
    for window, first, last in ((2, [1, 2], [8, 9]), (10, [1, 4], [6, 9])):
        found = report_of(tmp_path, logs.verl(curve=moving(range(1, 10))), window=window)
        norm = found["launches"][0]["windows"]["gradient norm"]
        assert (norm["first"]["steps"], norm["last"]["steps"]) == (first, last)
        assert (norm["first"]["mean"], norm["last"]["mean"]) == (sum(first) / 2, sum(last) / 2)
