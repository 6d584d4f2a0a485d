import pytest

from rlqual.errors import InputError
from tests.dumps.imitations import audit, draw, outcome, write_rollout, write_run, write_v1


@pytest.fixture
def resume(tmp_path):
    write_run(tmp_path / "a", range(4))
    return lambda **options: audit(tmp_path / "a", resumed=tmp_path / "b", **options)["resume-recovery"]


@pytest.mark.parametrize("rollouts", [[2, 3], [0, 1, 2, 3]])
def test_equal_runs_hold_and_say_what_was_not_seen(tmp_path, resume, rollouts):
    write_run(tmp_path / "b", rollouts, train=write_v1)
    found = resume()
    assert outcome(found) == "held"
    assert (found.status, "Adam's state" in found.cause) == ("unmeasured", True)


@pytest.mark.parametrize("rollouts", [[0, 1], [4, 5]])
def test_runs_that_share_nothing_after_the_restart_do_not_pass(tmp_path, resume, rollouts):
    write_run(tmp_path / "b", rollouts)
    assert resume().status == "unmeasured"


@pytest.mark.parametrize(("prompts_of", "words"), [(0, "replays the data order of rollout 0"), (7, "other prompts")])
def test_a_lost_data_cursor_fails_on_any_engine(tmp_path, resume, prompts_of, words):
    write_run(tmp_path / "b", [0, 1], seed=1)
    write_run(tmp_path / "b", [2], seed=1, prompts_of=prompts_of)
    found = resume(deterministic=False)
    assert (found.status, words in found.cause) == ("fail", True)


def test_over_sampling_may_keep_other_prompts(tmp_path, resume):
    samples = draw(2, prompts_of=7)
    write_rollout(tmp_path / "b", 2, samples[:4] + samples[8:])
    assert resume().status == "unmeasured"


def test_other_samples_fail_only_if_the_stack_is_known_to_repeat(tmp_path, resume):
    write_run(tmp_path / "b", [2, 3], seed=1)
    assert [resume(deterministic=known).status for known in (None, False, True)] == ["unmeasured", "unmeasured", "fail"]
    write_run(tmp_path / "b", [0, 1])
    assert [resume(deterministic=known).status for known in (None, False)] == ["fail", "unmeasured"]


def test_runs_that_differ_before_the_restart_are_nondeterministic(tmp_path, resume):
    write_run(tmp_path / "b", range(4), seed=1, norm=0.9)
    for found in (resume(), resume(resumed_at=2, deterministic=True)):
        assert (found.status, "before the restart" in found.cause) == ("unmeasured", True)


@pytest.mark.parametrize(("norm", "status"), [(0.500001, "unmeasured"), (0.9, "fail")])
def test_a_norm_on_the_same_samples_may_differ_by_rounding_alone(tmp_path, resume, norm, status):
    write_run(tmp_path / "b", [2, 3], norm=norm)
    assert outcome(resume()) == status


def test_a_run_is_not_compared_with_itself_and_may_lie_inside_the_other(tmp_path):
    write_run(tmp_path)
    with pytest.raises(InputError, match="DIR itself"):
        audit(tmp_path, resumed=tmp_path / ".")
    write_run(tmp_path / "again", [2])
    assert outcome(audit(tmp_path, resumed=tmp_path / "again")["resume-recovery"]) == "held"
    with pytest.raises(InputError, match=r"repeats .*--resumed"):
        audit(tmp_path)
