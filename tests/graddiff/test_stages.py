import json
import shutil

import pytest

from rlqual.evidence.layout import RunFolder
from rlqual.graddiff.comparison import compare_runs
from rlqual.graddiff.terminal import as_text
from rlqual.packets import freeze
from tests.graddiff.arms import pair_of, train_arm

BANDS = {"length_bonus": {"profile_band": {"enabled": True, "defaults": {"total": {"a": 1, "b": 20, "f": 0.5}}}}}


def test_a_run_and_its_repeat_part_nowhere(base, tmp_path):
    comparison = compare_runs([base, train_arm(tmp_path, updates=2)])
    (pair,) = comparison.pairs
    assert comparison.to_json()["first_difference"] is None
    assert (comparison.conclusive, pair.first_rounding, pair.updates_alike, pair.same_prompts) == (True, None, 2, True)
    assert "bit for bit" in as_text(comparison)


@pytest.mark.parametrize(
    ("change", "stage", "update"),
    [
        ({"training": {"shuffle": True}}, "prompts", 1),
        ({"parts": "other_weights"}, "weights", 1),
        ({"training": {"seed": 7}}, "rollouts", 1),
        ({"reward": "last-number"}, "rewards", 1),
        ({"shaping": BANDS}, "rewards", 1),
        ({"objective": {"std_eps": 1e-4}}, "advantages", 1),
        ({"sampling": {"temperature": 0.9003}}, "logprobs", 1),
        ({"objective": {"aggregation": "sample_mean"}}, "gradient", 1),
        ({"objective": {"mask_truncated": True}}, "gradient", 1),
        ({"objective": {"kl_beta": 0.041}}, "gradient", 2),  # the KL term has no slope at the start
        ({"optimizer": {"lr": 1.001e-3}}, "update", 1),
        ({"optimizer": {"clip_norm": 0.05}}, "update", 1),
        ({"optimizer": {"weight_decay": 0.0}}, "update", 1),
    ],
)
def test_one_change_shows_at_its_own_stage(base, tmp_path, change, stage, update):
    real = pair_of(base, train_arm(tmp_path, updates=update, **change)).first
    assert (real.stage, real.update) == (stage, update)


def test_other_micro_batches_differ_by_rounding_alone_and_hide_no_real_change(base, tmp_path):
    pair = pair_of(base, train_arm(tmp_path / "a", training={"micro_batch": 2, "layout": "padded"}, updates=2))
    assert (pair.first, pair.first_rounding.update, pair.updates_alike) == (None, 1, 2)
    for name, optimizer in {"rate": {"lr": 1.01e-3}, "clip": {"clip_norm": 0.09}}.items():
        changed = train_arm(tmp_path / name, training={"micro_batch": 2}, optimizer=optimizer)
        assert pair_of(base, changed).first.stage == "update"


def test_layers_show_a_gradient_of_the_same_direction_and_half_the_size(base, tmp_path):
    pair = pair_of(base, train_arm(tmp_path, "halved", replay=True))
    assert {"model.layers.0", "model.layers.1", "all"} <= {layer.name for layer in pair.gradients.layers}
    assert all((layer.cosine, layer.scale) == pytest.approx((1, 0.5)) for layer in pair.gradients.layers)
    assert pair.gradients.same_samples
    assert "but trains as `token_mean` times 0.5" in pair.aggregations[1].sentence


def test_other_pinned_prompts_are_said_even_before_they_are_drawn(base, tmp_path):
    packet = tmp_path / "packet"
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": f"{n} and {n}", "answer": "1"}) + "\n" for n in range(20)))
    freeze(rows, packet)
    pair = pair_of(base, train_arm(tmp_path / "run", packet=str(packet)))
    assert (pair.same_prompts, pair.first.stage) == (False, "prompts")


def test_a_run_from_a_script_is_compared_by_what_it_declares(base, tmp_path):
    header = RunFolder(train_arm(tmp_path, optimizer={"lr": 2e-3}, updates=2)).header
    header.write_text(json.dumps(json.loads(header.read_text()) | {"recipe": None, "command": ["python", "train.py"]}))
    start = RunFolder(tmp_path).phase("arm", "continuous") / "rank-0" / "start.json"
    document = json.loads(start.read_text())
    document["inputs"]["prompt_tokens"].popitem()  # a script pins only the rows that it reaches
    start.write_text(json.dumps(document))
    pair = pair_of(base, tmp_path)
    assert pair.same_prompts
    assert (pair.settings, pair.first.stage) == ({"optimizer.lr": (1e-3, 2e-3)}, "update")


@pytest.mark.parametrize(
    "lost", ["rank-0/probes-0002.safetensors", "rank-0/rollout-0001.json", "outcome.json", "rank-0"]
)
def test_missing_evidence_is_never_no_difference(base, tmp_path, lost):
    path = RunFolder(shutil.copytree(base, tmp_path / "copy")).phase("arm", "continuous") / lost
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    comparison = compare_runs([base, tmp_path / "copy"])
    assert (comparison.conclusive, comparison.first) == (False, None)
    assert "Inconclusive" in as_text(comparison)
