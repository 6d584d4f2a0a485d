"""A pass says which declared parts of the objective and the reward had no effect on the run, and only those."""

import dataclasses

import pytest

from rlqual.gates.judgement import judge_gate
from rlqual.gates.result import Status
from rlqual.trainer.losses import micro_batch_loss
from rlqual.trainer.parts import Parts
from tests.trainer.support import tiny_arm, train

REUSED = {"updates_per_rollout": 2}


def overlong(limit):
    return {"max_response_length": limit, "overlong_buffer_length": 11, "overlong_buffer_penalty": 0.5}


def judged(path, gate, parts=None, training=None, **sections):
    arm = tiny_arm(training={"replay": True, "updates": 2, "split_after": 1} | (training or {}), **sections)
    return judge_gate(train(path, arm, ["continuous"], parts and f"{__name__}:{parts}"), gate)


@pytest.mark.parametrize(
    ("gate", "words", "idle", "active"),
    [
        ("reward-replay", "length shaping", {"shaping": overlong(100)}, {"shaping": overlong(12)}),
        (
            "mixed-reward-groups",
            "only the length shaping",
            {"shaping": overlong(12), "parts": "all_right"},
            {"shaping": overlong(12)},
        ),
        (
            "gradient-replay",
            "clip's bounds",
            {"training": REUSED, "optimizer": {"lr": 1e-6}},
            {"training": REUSED, "optimizer": {"lr": 1e-2}},
        ),
        (
            "gradient-replay",
            "score centering",
            {"objective": {"score_centering": "tis"}},
            {"objective": {"score_centering": "tis"}, "sampling": {"lag": 1}},
        ),
        (
            "gradient-replay",
            "importance weights",
            {"objective": {"importance": "token_truncate"}, "training": REUSED},
            {"objective": {"importance": "token_truncate"}, "sampling": {"lag": 1}},
        ),
        (
            "gradient-replay",
            "entropy_coef = 0",
            {"objective": {"entropy_coef": 1e-7}},
            {"objective": {"entropy_coef": 0.05}},
        ),
    ],
)
def test_what_had_no_effect_is_listed(tmp_path, gate, words, idle, active):
    results = [judged(tmp_path / name, gate, **sections) for name, sections in (("idle", idle), ("active", active))]
    assert [result.status for result in results] == [Status.PASS] * 2
    assert [words in " ".join(result.not_exercised) for result in results] == [True, False]


def test_a_clip_within_the_losss_rounding_is_listed(tmp_path, monkeypatch):
    narrow = {"training": REUSED, "optimizer": {"lr": 1e-6}, "objective": {"clip_low": 1e-5, "clip_high": 1e-5}}
    assert "clip's bounds" not in str(judged(tmp_path / "wide", "gradient-replay", **narrow).not_exercised)
    monkeypatch.setattr("rlqual.gates.objective.loss_epsilon", lambda _: 2**-7)
    assert "the loss's rounding" in str(judged(tmp_path / "16", "gradient-replay", **narrow).not_exercised)


def test_a_lost_entropy_term_is_named(tmp_path):
    result = judged(tmp_path, "gradient-replay", "without_entropy", objective={"entropy_coef": 0.05})
    assert result.status is Status.FAIL
    assert "matches entropy_coef = 0" in result.cause


def all_right():
    return Parts(score=lambda task, completions: [1.0] * len(completions))


def without_entropy():
    def loss(inputs, weights, objective):
        return micro_batch_loss(inputs, weights, dataclasses.replace(objective, entropy_coef=0.0))

    return Parts(loss=loss)
