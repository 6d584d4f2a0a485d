"""Several workers, in processes of their own."""

import dataclasses

import numpy as np
import pytest

from rlqual.evidence.records import PHASES
from rlqual.recipe.schema import Lora, Workers
from tests.support.runs import shared_launcher
from tests.trainer.support import assert_resumed_exactly, evidence_of, jobs_of, shallow_arm, train

UNEVEN = {"sampling": {"samples_per_prompt": 5}, "training": {"prompts_per_update": 1, "micro_batch": 2}}
ONE_IDLE = {"sampling": {"samples_per_prompt": 2}, "training": {"prompts_per_update": 1}}
LOOPED = {"model": {"loops": 2}, "objective": {"name": "rltt", "loop_weights": "learned"}}
OURO = {"model": {"name": "tiny-ouro"}, "objective": {"name": "rltt", "loop_weights": "exit_pdf"}}
HRM = {"model": {"name": "tiny-hrm"}, "objective": {"name": "rltt"}}
REUSED = {"model": {"lora": Lora()}, "training": {**UNEVEN["training"], "updates_per_rollout": 3}}
long = pytest.mark.long


@pytest.mark.parametrize(
    ("sections", "workers"),
    [
        pytest.param(UNEVEN, Workers(2), id="uneven"),
        pytest.param(ONE_IDLE | {"model": {"name": "tiny-ouro"}}, Workers(3), id="idle-worker-and-unused-gate"),
        pytest.param(UNEVEN | LOOPED, Workers(2, sharding="fsdp2"), id="fsdp2-looped"),
        pytest.param(UNEVEN | OURO, Workers(2, sharding="fsdp2"), id="fsdp2-ouro", marks=long),
        pytest.param(UNEVEN | HRM, Workers(2, sharding="fsdp2"), id="fsdp2-hrm", marks=long),
        pytest.param(UNEVEN | REUSED, Workers(2, sharding="fsdp2"), id="fsdp2-lora-inside-a-rollout", marks=long),
        pytest.param(ONE_IDLE, Workers(3, sharding="fsdp2"), id="fsdp2-idle-worker", marks=long),
        pytest.param(UNEVEN, Workers(1, sharding="fsdp2"), id="fsdp2-alone", marks=long),
    ],
)
def test_workers_sample_and_learn_what_one_does_and_resume_exactly(tmp_path, sections, workers):
    arm = shallow_arm(**sections)
    alone = train(tmp_path / "alone", arm, PHASES[:1]).continuous
    for job in jobs_of(tmp_path / "team", dataclasses.replace(arm, workers=workers)).values():
        outcome = shared_launcher().run_phase(job, lambda line: None)
        assert outcome.status == "finished", outcome.reason
    team = evidence_of(tmp_path / "team")

    assert_resumed_exactly(team)
    assert len(team.continuous.workers) == workers.count
    for mine, theirs in zip(alone.batches, team.continuous.batches, strict=True):
        assert [(s.id, s.tokens.tolist(), s.advantage) for s in mine.samples] == [
            (s.id, s.tokens.tolist(), s.advantage) for s in theirs.samples
        ]
    for worker in team.continuous.workers:
        for update in (1, 2):
            expected, found = alone.workers[0].probes[update], worker.probes[update]
            for stage in ("gradient", "clipped"):
                mine, theirs = (by_coordinate(probes, stage) for probes in (expected, found))
                shared = np.array([(mine[key], theirs[key]) for key in mine.keys() & theirs.keys()])
                assert np.linalg.norm(shared[:, 0] - shared[:, 1]) < 2e-5 * np.linalg.norm(shared[:, 0])
    if workers.sharding == "fsdp2":
        saved = {path.suffix for path in (tmp_path / "team" / "checkpoints").rglob("*") if path.is_file()}
        assert saved == {".json", ".safetensors"}


def by_coordinate(probes, stage):
    return dict(zip(zip(probes.tensor, probes.index, strict=True), getattr(probes, stage), strict=True))
