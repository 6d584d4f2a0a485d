"""Missing, empty, corrupt or non-finite evidence never qualifies."""

import functools
import json
import operator
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest

from rlqual.errors import RlqualError
from rlqual.evidence import read_run
from rlqual.evidence.layout import RunFolder
from rlqual.files import sha256_file
from rlqual.gates.judgement import judge, judge_gate
from rlqual.gates.result import Status, Verdict
from rlqual.pipelines.audit import audit_saved
from tests.gates.editing import edit_samples, edit_update
from tests.support.runs import ONE_ARM, shared_run

NAN = float("nan")
HARMS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "an empty record": lambda path: path.write_text('{"format": "rlqual.run", "version": 2}'),
    "deeply nested": lambda path: path.write_text("[" * 100_000),
}


@pytest.fixture
def copy(healthy_folder, tmp_path):
    return shutil.copytree(healthy_folder, tmp_path / "run")


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("stride", [len(HARMS), pytest.param(1, marks=pytest.mark.long)])
def test_one_harmed_file_makes_the_run_inconclusive(tmp_path, harm, stride):
    copy = shutil.copytree(shared_run(ONE_ARM)[0].path, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    records = [path for path in sorted((copy / "evidence").rglob("*")) if path.suffix not in ("", ".log")]
    kinds = {(path.name.split("-0")[0], path.suffix, path.parent.name == "replay"): path for path in records}
    assert len(kinds) > 10
    for path in list(kinds.values())[list(HARMS).index(harm) % stride :: stride]:
        content = path.read_bytes()
        HARMS[harm](path)
        judgement = audit_saved(RunFolder(copy))
        assert judgement.verdict is Verdict.INCONCLUSIVE, path
        assert judgement.broke_off
        path.write_bytes(content)
    assert audit_saved(RunFolder(copy)).verdict is Verdict.QUALIFIED


def rewrite(path, document):
    """As its worker would have, so that the value alone must give it away, and no hash."""
    path.write_text(json.dumps(document))
    marker = next(folder / "done.json" for folder in path.resolve().parents if (folder / "done.json").exists())
    done = json.loads(marker.read_text())
    done["files"][str(path.resolve().relative_to(marker.parent))] = sha256_file(path)
    marker.write_text(json.dumps(done))


@pytest.mark.parametrize(
    "seed", [seed if seed < 60 else pytest.param(seed, marks=pytest.mark.long) for seed in range(300)]
)
def test_a_changed_value_crashes_no_gate(copy, seed):
    draw = random.Random(seed)
    path = draw.choice(sorted((copy / "evidence").rglob("rank-*/[!d]*.json")))
    document = parent = json.loads(path.read_text())
    key = draw.choice([key for key in document if key not in ("format", "version")])
    while isinstance(parent[key], dict | list) and parent[key] and draw.random() < 0.9:
        parent = parent[key]
        key = draw.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    like = {
        int: [-1, 0, 10**9],
        float: ["nan", -1, 0, 1e308],
        list: [[], *([parent[key][:1]] if isinstance(parent[key], list) else [])],
    }
    parent[key] = draw.choice(like.get(type(parent[key]), [None, {}, "nan"]) if draw.random() < 0.9 else [None])
    rewrite(path, document)
    assert [result.cause for result in judge(read_run(copy)).results if result.own_error] == []


@pytest.mark.parametrize(
    ("file", "keys", "value", "verdict"),
    [
        ("update-0002", ["seconds"], 7.0, "qualified"),
        ("segments-0002", ["items", 0, "logprobs", "at", 0], 1, "rejected"),
        ("segments-0002", ["items", 0, "logprobs"], [], "inconclusive"),
        ("segments-0002", ["items", 0, "tokens", "at", 0], 1, "rejected"),
        ("segments-0002", ["items", 0, "tokens", "at", 0], 10**6, "inconclusive"),
        ("trajectories-0002", ["items", 0, "prompt_length"], 99, "inconclusive"),
        ("update-0002", ["tensors", 0, "lr"], 0.5, "rejected"),
        ("update-0002", ["index"], 9, "inconclusive"),
        ("trajectories-0001", ["items", 0, "reward"], 123.0, "rejected"),
        ("../replay/rank-0/replayed-rollout-0001", ["samples", 0, "sample"], 999, "inconclusive"),
        ("rescored", ["rollouts", 0, "second"], [], "inconclusive"),
    ],
)
def test_a_changed_value_is_judged_for_what_it_is(copy, file, keys, value, verdict):
    path = copy / "evidence/grpo/continuous/rank-0" / f"{file}.json"
    document = json.loads(path.read_text())
    functools.reduce(operator.getitem, keys[:-1], document)[keys[-1]] = value
    rewrite(path, document)
    judgement = judge(read_run(copy))
    assert judgement.verdict == verdict
    assert not any(result.own_error for result in judgement.results)


def test_evidence_of_a_later_release_is_refused_by_name(copy):
    header = copy / "run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": 99}))
    with pytest.raises(RlqualError, match="version 99 is newer"):
        read_run(copy)


def poison(records, key, field):
    records[key] = replace(records[key], **{field: np.full_like(getattr(records[key], field), NAN)})


@pytest.mark.parametrize(
    ("gate", "change"),
    [
        ("finite-gradients", lambda arm: edit_samples(arm.resume, lambda s: {"reward": NAN})),
        ("finite-gradients", lambda arm: edit_update(arm.split, 2, tensors=lambda t: {"gradient_norm": NAN})),
        ("reward-replay", lambda arm: edit_samples(arm.continuous, lambda s: {"reward": NAN})),
        ("advantage-replay", lambda arm: edit_samples(arm.continuous, lambda s: {"advantage": NAN})),
        ("logprob-agreement", lambda arm: edit_samples(arm.continuous, lambda s: {"logprobs": s.logprobs * NAN})),
        ("gradient-replay", lambda arm: poison(arm.continuous.workers[0].probes, 2, "gradient")),
        ("gradient-replay", lambda arm: poison(arm.continuous.workers[0].row_gradients, 2, "reward")),
        ("update-replay", lambda arm: poison(arm.continuous.workers[0].probes, 3, "weight_after")),
        ("update-replay", lambda arm: poison(arm.continuous.workers[0].probes, 3, "second_after")),
        ("update-replay", lambda arm: poison(arm.continuous.workers[0].probes, 3, "clipped")),
        ("adam-state-change", lambda arm: poison(arm.continuous.workers[0].probes, 3, "weight_after")),
    ],
)
def test_a_nan_never_passes(arm, gate, change):
    change(arm)
    result = judge_gate(arm, gate)
    assert result.status is not Status.PASS
    assert not result.own_error
    assert "damaged" not in result.cause
