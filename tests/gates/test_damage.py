"""Missing, empty, corrupt or non-finite evidence never qualifies."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest

from rlqual.errors import RlqualError
from rlqual.evidence import read_run
from rlqual.evidence.layout import RunFolder
from rlqual.gates.judging import judge, judge_gate
from rlqual.gates.result import Status, Verdict
from rlqual.pipelines.auditing import audit_saved
from tests.gates.editing import edit_samples, edit_update

NAN = float("nan")
HARMS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "an empty record": lambda path: path.write_text('{"format": "rlqual.run", "version": 1}'),
    "deeply nested": lambda path: path.write_text("[" * 100_000),
}


@pytest.fixture
def copy(healthy_folder, tmp_path):
    return shutil.copytree(healthy_folder, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))


@pytest.mark.parametrize("harm", HARMS)
def test_one_harmed_file_makes_the_run_inconclusive(copy, harm):
    records = [path for path in sorted((copy / "evidence").rglob("*")) if path.suffix not in ("", ".log")]
    kinds = {path.name.split("-0")[0] + path.suffix: path for path in records}
    assert len(kinds) > 10
    for path in kinds.values():
        content = path.read_bytes()
        HARMS[harm](path)
        judgement = audit_saved(RunFolder(copy))
        assert judgement.verdict is Verdict.INCONCLUSIVE, path
        assert judgement.broke_off
        path.write_bytes(content)
    assert audit_saved(RunFolder(copy)).verdict is Verdict.QUALIFIED


@pytest.mark.parametrize("seed", range(40))
def test_a_changed_value_neither_qualifies_nor_crashes(copy, seed):
    draw = random.Random(seed)
    path = draw.choice(sorted((copy / "evidence").rglob("rank-*/[!d]*.json")))
    document = parent = json.loads(path.read_text())
    key = draw.choice([key for key in document if key not in ("format", "version")])
    while isinstance(parent[key], dict | list) and parent[key] and draw.random() < 0.8:
        parent = parent[key]
        key = draw.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    parent[key] = draw.choice([None, [], {}, "nan", -1, 10**9, 1e308])
    path.write_text(json.dumps(document, indent=1))
    assert judge(read_run(copy)).verdict is Verdict.INCONCLUSIVE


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
        ("logprob-agreement", lambda arm: edit_samples(arm.continuous, lambda s: {"logprobs": [NAN] * len(s.tokens)})),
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
    assert judge_gate(arm, gate).status is not Status.PASS
