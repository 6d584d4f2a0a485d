"""Loops that look odd to a replay, and qualify with nothing waived."""

import json

import pytest

from rlqual import receipts
from rlqual.report.outline import outline
from tests.replay.support import ONE_PASS, check_loop
from tests.support.marks import long_but
from tests.support.runs import shared_key

long = pytest.mark.long


def signed(checked):
    return receipts.verify(checked.folder, [shared_key().public_path], strict=True)


def assert_qualified(checked):
    checked.assert_healthy()
    assert signed(checked).accepted
    assert not list(checked.folder.glob("checkpoints/.snapshots/*/*"))


@pytest.mark.parametrize(
    "words",
    [
        "moe bfloat16 exports",
        "bfloat16 refuses-float32 exports",
        *(
            pytest.param(words, marks=long)
            for words in (
                "fused-rms-norm",
                "bfloat16 two-passes",
                "bfloat16-weights lora dropout kl exports",
                "bfloat16-weights lora refuses-float32 exports",
                "bfloat16-copy",
                "own-generator run-id makes-adams-state",
                "lora add-adapter",
                "fsdp checkpoint-wrapper",
                "moe",
                "fsdp bfloat16 exports",
                "fsdp lora kl",
                "fsdp moe bfloat16",
            )
        ),
    ],
)
def test_it_qualifies_on_the_stock_model(tmp_path, words):
    checked = check_loop(tmp_path, words)
    assert_qualified(checked)
    assert checked.judgement.caveats == []
    assert checked.arm.first_resume is None


@long
@pytest.mark.parametrize("seed", range(1, 21))
@pytest.mark.parametrize("words", ["moe sharp bfloat16", "moe sharp bfloat16-weights lora", "sharp bfloat16"])
def test_rounding_raises_no_alarm_whatever_the_weights(tmp_path, monkeypatch, words, seed):
    monkeypatch.setenv("SEED", str(seed))
    checked = check_loop(tmp_path, words, quick=True)
    assert checked.having("fail") == set(), repr(checked)
    if (
        "moe" in words
        and "which a fault or this dtype's rounding may cause" in checked.gate("gradient-replay")["cause"]
    ):
        pytest.xfail("a token that rounding sends to another expert can move one tensor's gradient too far to judge")
    checked.assert_waived("resume-recovery", "heldout-equality")


def test_lora_with_dropout_has_its_reference_compared(tmp_path):
    checked = check_loop(tmp_path, "lora dropout kl exports")
    assert_qualified(checked)
    assert checked.arm.continuous.steps[0].shares[0].dropout_active
    agreement = checked.gate("logprob-agreement")
    assert agreement["measured"]["reference_tokens"] > 200
    assert agreement["measured"]["reference_gap"] < 1e-5
    assert not any("too little" in situation for situation in agreement["not_exercised"])


def test_two_shards_are_replayed_in_one_process(tmp_path):
    checked = check_loop(tmp_path, "fsdp exports")
    assert_qualified(checked)
    first, second = checked.arm.continuous.workers
    assert first.order.files.keys().isdisjoint(second.order.files)
    assert any("weights" in name for name in second.order.files)  # it wrote shards of its own
    assert checked.gate("gradient-replay")["measured"]["residual"] < 1e-5


@pytest.mark.parametrize(
    "words",
    [
        "ddp scaled-loss logs-a-gradient",
        *(pytest.param(words, marks=long) for words in ("fsdp", "fsdp always-syncs", "ddp always-syncs bfloat16")),
    ],
)
def test_a_budget_of_one_pass_says_how_much_it_replayed(tmp_path, words):
    checked = check_loop(tmp_path, words, quick=True, replay_tokens=ONE_PASS)
    checked.assert_waived("resume-recovery", "heldout-equality")
    coverage = checked.gate("gradient-replay")["measured"]["coverage"]
    assert 0 < coverage["trained tokens"]["compared"] < coverage["trained tokens"]["recorded"] / 6
    assert coverage["updates by the sum of their passes"] == {"compared": 3, "recorded": 3}
    if "ddp" in words:  # one replica writes
        assert not any("weights" in name for name in checked.arm.continuous.workers[1].order.files)


def test_micro_batches_that_share_a_backward_pass_are_replayed_together(tmp_path):
    checked = check_loop(tmp_path, "one-backward", quick=True, replay_tokens=ONE_PASS)
    checked.assert_waived("resume-recovery", "heldout-equality")
    assert all(checked.arm.continuous.workers[0].replayed_updates[1].rows)


@pytest.mark.parametrize(
    ("words", "launches_again"),
    long_but(
        [
            ("unseeded", False),
            ("late-noise", True),
            ("noise step-seeded", False),
            ("unseeded dynamic", False),
        ],
        1,
    ),
)
def test_a_stack_that_does_not_repeat_itself_qualifies_and_says_so(tmp_path, words, launches_again):
    checked = check_loop(tmp_path, words)
    assert_qualified(checked)
    assert (checked.arm.first_resume is not None) == launches_again
    assert "does not repeat itself" in outline(checked.judgement).headline
    assert "does not repeat itself" in json.dumps(signed(checked).predicate["caveats"])
    assert 3 in checked.arm.resume.workers[0].row_gradients


@long
@pytest.mark.parametrize("words", ["unseeded", "late-noise"])
def test_it_is_inconclusive_if_it_must_repeat_itself(tmp_path, words):
    checked = check_loop(tmp_path, words, deterministic=True)
    checked.assert_healthy(unmeasured=["resume-recovery", "heldout-equality"])
    assert "full_determinism" in checked.gate("resume-recovery")["cause"]


@pytest.mark.parametrize(
    ("words", "own_model"),
    long_but(
        [
            ("patched-rms-norm", True),
            ("fsdp plain exports", False),
            ("bfloat16 refuses-float32 exports", True),
            ("fsdp lora bfloat16", True),
            ("plain unseeded", False),
        ],
        0,
    ),
)
def test_the_headline_and_the_receipt_say_when_the_architecture_was_trusted(tmp_path, words, own_model):
    checked = check_loop(tmp_path, words, own_model=own_model)
    assert_qualified(checked)
    assert "architecture was trusted" in outline(checked.judgement).headline
    predicate = signed(checked).predicate
    assert "architecture was trusted" in json.dumps(predicate["caveats"])
    assert predicate["phases"]["script"]["continuous"]["replay"]["own_model"]


@long
def test_a_routers_own_loss_is_no_false_alarm(tmp_path):
    checked = check_loop(tmp_path, "moe router-loss", quick=True)
    assert checked.verdict == "inconclusive"
    assert "an auxiliary loss on them is not replayed" in checked.gate("gradient-replay")["cause"]


def test_a_loss_with_no_reference_cannot_pass(tmp_path):
    checked = check_loop(tmp_path, "unnamed-loss", quick=True)
    assert checked.verdict == "inconclusive"
    assert "no reference formula" in checked.gate("gradient-replay")["cause"]


@pytest.mark.parametrize("words", ["fsdp1", pytest.param("fsdp1 original-parameters bfloat16", marks=long)])
def test_the_flat_parameters_of_fsdp_1_are_read_tensor_by_tensor(tmp_path, words):
    checked = check_loop(tmp_path, words)
    checked.assert_healthy()
    assert checked.arm.resume.workers[1].start.settings["model.sharding"] == "fsdp1"


@long
@pytest.mark.parametrize(
    ("fault", "gate"), [("forgets-adam", "resume-recovery"), ("skips-a-backward", "gradient-replay")]
)
def test_faults_show_under_fsdp_1(tmp_path, fault, gate):
    check_loop(tmp_path, f"fsdp1 {fault}").assert_rejected(gate)
