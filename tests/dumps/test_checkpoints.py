import math

import pytest

from tests.dumps.imitations import audit, outcome, train_states, with_status, write_fsdp, write_megatron, write_run

WRITERS = [write_megatron, write_fsdp]


def write_all(folder, states, write=write_megatron, first=0, **options):
    for rollout, state in list(enumerate(states))[first:]:
        write(folder, rollout, state, **options)
    return folder


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("lr", [1e-3, 1e-6])
def test_two_checkpoints_show_adam_at_work(tmp_path, write, lr):
    results = audit(write_all(tmp_path, train_states(lr=lr), write))
    assert with_status(results, "held") == {"adam-state-change"}
    assert len(results["adam-state-change"].measured["checkpoints"]) == 2
    assert not results["all"].broke_off


@pytest.mark.parametrize("write", WRITERS)
def test_one_checkpoint_shows_no_change(tmp_path, write):
    found = audit(write(tmp_path, 1, train_states()[1]))["adam-state-change"]
    assert (found.status, "needs two" in found.cause) == ("unmeasured", True)


def test_checkpoints_without_adam_name_the_flag(tmp_path):
    found = audit(write_all(tmp_path, train_states(), adam=False))["adam-state-change"]
    assert (found.status, "--no-save-optim" in found.cause) == ("unmeasured", True)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("training", "words"),
    [({"silent_after": 0}, "all zero"), ({"silent_after": 1}, "zero gradient"), ({"lr": 0}, "the weights did not")],
)
def test_decay_and_old_momentum_are_no_learning(tmp_path, write, training, words):
    found = audit(write_all(tmp_path, train_states(**training), write))["adam-state-change"]
    assert (found.status, words in found.cause) == ("fail", True)


def test_a_step_count_that_starts_again_fails(tmp_path):
    assert "from 2 in" in audit(write_all(tmp_path, train_states(lose_at=2), write_fsdp))["adam-state-change"].cause


def test_one_non_finite_value_fails(tmp_path):
    states = train_states()
    states[-1]["up"]["exp_avg"][5, 9] = math.nan
    assert "non-finite" in audit(write_all(tmp_path, states, axis=0))["adam-state-change"].cause


def resume_of(tmp_path, resumed_states, write=write_megatron, first=2, resumed_options=None, **options):
    write_all(tmp_path / "continuous", train_states(), write)
    write_all(tmp_path / "resumed", resumed_states, write, first, **resumed_options or {})
    return audit(tmp_path / "continuous", resumed=tmp_path / "resumed", **options)["resume-recovery"]


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_equal_state_passes_however_it_was_sharded(tmp_path, axis):
    assert outcome(resume_of(tmp_path, train_states(), resumed_options={"axis": axis})) == "held"


def test_only_the_checkpoint_that_was_loaded_shows_nothing(tmp_path):
    assert resume_of(tmp_path, train_states()[:2], first=1).status == "unmeasured"


@pytest.mark.parametrize(("write", "first"), [(write_fsdp, 2), (write_megatron, 1)])
def test_lost_moments_fail(tmp_path, write, first):
    found = resume_of(tmp_path, train_states(lose_at=2), write, first)
    assert (found.status, "Adam's" in found.cause) == ("fail", True)


def test_two_swapped_values_or_two_flipped_signs_fail(tmp_path):
    for name, change in {"swapped": lambda row: row[[1, 0]], "flipped": lambda row: -row[:2]}.items():
        states = train_states()
        row = states[2]["up"]["exp_avg"][0]
        row[:2] = change(row)
        assert resume_of(tmp_path / name, states).status == "fail"


def test_a_lost_schedule_fails(tmp_path):
    assert "lr is 0.002 for 0.001" in resume_of(tmp_path, train_states(), write_fsdp, 2, {"lr": 2e-3}).cause


def test_state_that_differs_throughout_fails_only_on_a_stack_known_to_repeat(tmp_path):
    found = resume_of(tmp_path / "unknown", train_states(seed=1))
    assert (found.status, "--deterministic" in found.cause) == ("unmeasured", True)
    assert resume_of(tmp_path / "declared", train_states(seed=1), deterministic=True).status == "fail"


def test_the_same_samples_show_that_the_state_should_be_the_same(tmp_path):
    write_run(tmp_path / "continuous")
    write_run(tmp_path / "resumed", [2])
    assert resume_of(tmp_path, train_states(lose_at=2)).status == "fail"
