import pytest

from tests.dumps.imitations import FLAT, MIXED, audit, outcome, with_status, write_verl


def test_texts_and_scores_show_mixed_groups_alone(tmp_path):
    write_verl(tmp_path / "rollouts", 1)
    write_verl(tmp_path / "validation", 1, FLAT)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    results = audit(tmp_path)
    assert with_status(results, "held") == {"mixed-reward-groups"}
    assert results["mixed-reward-groups"].measured["mixed"] == 2
    assert "verl" in results["token-ledger"].cause


def test_a_prompt_drawn_twice_does_not_make_two_flat_groups_a_mixed_one(tmp_path):
    write_verl(tmp_path, 1, [[1.0] * 4, [0.0] * 4, [0.0] * 4], prompts=[1, 1, 2])
    assert with_status(audit(tmp_path), "fail") == {"mixed-reward-groups"}


def test_single_responses_fail_only_under_grpo(tmp_path):
    write_verl(tmp_path, 1, [[1.0], [0.0]])
    assert [audit(tmp_path, estimator=name)["mixed-reward-groups"].status for name in (None, "grpo")] == [
        "unmeasured",
        "fail",
    ]


def test_a_non_finite_score_fails(tmp_path):
    write_verl(tmp_path, 1, [*MIXED, [float("nan"), 0.0, 0.0, 0.0]])
    assert with_status(audit(tmp_path), "fail") == {"finite-gradients"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_reads_alike(tmp_path, encoding):
    path = write_verl(tmp_path, 1)
    path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n\r\n").encode(encoding))
    assert (
        audit(tmp_path)["mixed-reward-groups"].measured.items()
        >= {"groups": 3, "mixed": 2, "mixed_required": 1}.items()
    )


@pytest.mark.parametrize(
    ("change", "status"), [({}, "held"), ({"seed": 1}, "unmeasured"), ({"prompts": [10, 11, 12]}, "fail")]
)
def test_a_resumed_run_is_compared_by_its_texts_in_any_order(tmp_path, change, status):
    for step in (1, 2):
        write_verl(tmp_path / "a", step)
    write_verl(tmp_path / "b", 2, **change)
    assert outcome(audit(tmp_path / "a", resumed=tmp_path / "b")["resume-recovery"]) == status
