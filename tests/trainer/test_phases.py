"""Whole phases, in this process."""

import dataclasses
import json
import math
import pickle
import shutil
import subprocess
import sys

import pytest
import torch

from rlqual.errors import RlqualError
from rlqual.evidence.records import PHASES
from rlqual.files import sha256_file
from rlqual.recipe.schema import Lora
from rlqual.trainer.parts import Parts
from rlqual.trainer.phases import run_phase
from rlqual.trainer.sampler_service import SamplerService
from tests.trainer.support import assert_resumed_exactly, evidence_of, jobs_of, shallow_arm, tiny_arm, train

ONE_TOKEN = {"samples_per_prompt": 1, "max_new_tokens": 1}
LAGGED = {
    "sampling": {"lag": 1, "top_k": 20, "top_p": 0.9},
    "training": {"updates": 7, "updates_per_rollout": 2, "split_after": 3, "shuffle": True},
    "objective": {"score_centering": "tis", "kl_beta": 0, "entropy_coef": 0.01},
    "shaping": {"stop_properly_penalty_coef": 0.5},
}
RECIPES = {
    "plain": {"training": {"layout": "padded"}, "optimizer": {"schedule": "cosine", "warmup_updates": 1}},
    "lora-bfloat16": {"model": {"lora": Lora(), "dtype": "bfloat16"}, "sampling": {"own_weights": True}},
    "learned-loops": {"model": {"loops": 2}, "objective": {"name": "rltt", "loop_weights": "learned"}},
    "ouro": {"model": {"name": "tiny-ouro", "loops": 2}, "objective": {"name": "rltt", "loop_weights": "exit_pdf"}},
    "hrm": {"model": {"name": "tiny-hrm", "loops": 3}, "objective": {"name": "rltt"}},
    "lagged-inside-a-rollout": LAGGED,
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_resumed_run_equals_an_unbroken_one_and_its_export_reloads(tmp_path, name):
    evidence = train(tmp_path, shallow_arm(**RECIPES[name]))
    assert_resumed_exactly(evidence)
    worker = evidence.resume.workers[0]
    assert worker.start.inputs == evidence.plan.inputs
    for live, reloaded in zip(worker.export.live, worker.export.reloaded, strict=True):
        assert reloaded == pytest.approx(live, abs=1e-4)
    assert [path.name for path in (tmp_path / "checkpoints" / "arm").iterdir()] == [
        f"update-{evidence.declared.split_after}"
    ]
    assert worker.done.usage["tokens_per_second"] > 0


class Deferred:
    """A sampler elsewhere: it gets a copy of each request, and works only when the answer is wanted."""

    def __init__(self, job):
        self.service = SamplerService(job, "cpu")

    def submit(self, request):
        return request

    def result(self, request):
        return pickle.loads(pickle.dumps(self.service.submit(pickle.loads(pickle.dumps(request)))))


@pytest.mark.long
def test_a_remote_sampler_lags_by_the_declared_rollouts_and_changes_nothing(tmp_path):
    local = train(tmp_path / "local", tiny_arm(**LAGGED), PHASES[:1]).continuous
    for job in jobs_of(tmp_path / "remote", tiny_arm(**LAGGED)).values():
        run_phase(job, remote_sampler=Deferred(job))
    remote = evidence_of(tmp_path / "remote")
    assert_resumed_exactly(remote)
    assert [batch.shares for batch in remote.continuous.batches] == [batch.shares for batch in local.batches]
    assert [batch.shares[0].policy_version for batch in local.batches] == [0, 0, 2, 4]
    assert local.batches[2].shares[0].sampler.fingerprints.items() >= local.steps[1].shares[0].state.weights.items()
    samples = [sample for batch in local.batches for sample in batch.samples]
    assert all(s.reward == s.raw_reward * (0.5 if s.finish == "length" else 1) for s in samples)
    assert any(sample.reward != sample.raw_reward for sample in samples)
    assert [step.segments[0].old_logprobs is None for step in local.steps] == [True, False] * 3 + [True]


@pytest.mark.parametrize("shuffle", [False, True])
def test_prompts_wrap_into_the_next_epoch(tmp_path, shuffle):
    arm = shallow_arm(training={"prompts_per_update": 8, "shuffle": shuffle}, sampling=ONE_TOKEN)
    evidence = train(tmp_path, arm, PHASES[:1])
    samples = [sample for batch in evidence.continuous.batches for sample in batch.samples]
    drawn, stored = [sample.prompt_id for sample in samples], evidence.declared.data.prompt_ids
    assert [sample.epoch for sample in samples] == [0] * 12 + [1] * 12
    assert sorted(drawn[:12]) == sorted(drawn[12:]) == sorted(stored)
    assert len({tuple(drawn[:12]), tuple(drawn[12:]), tuple(stored)}) == (3 if shuffle else 1)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("constant", [0, 0.5, 1, 1, 1]), ("linear", [0, 0.5, 1, 2 / 3, 1 / 3]), ("cosine", [0, 0.5, 1, 0.75, 0.25])],
)
def test_schedules(tmp_path, schedule, factors):
    arm = shallow_arm(
        training={"updates": 5, "prompts_per_update": 1},
        sampling={"samples_per_prompt": 2, "max_new_tokens": 2},
        optimizer={"schedule": schedule, "warmup_updates": 2},
    )
    steps = train(tmp_path, arm, PHASES[:1]).continuous.steps
    assert [step.shares[0].tensors[0].lr / 1e-3 for step in steps] == pytest.approx(factors)


def test_evaluation_has_streams_of_its_own_and_sees_the_model_learn(tmp_path):
    def run(name, **sections):
        sections = {"require": ("convergence",), "evaluation": {"samples_per_prompt": 8}} | sections
        return train(tmp_path / name, shallow_arm(**sections), PHASES[:1]).continuous.workers[0]

    still = run("still", optimizer={"lr": 0})
    assert still.before == still.after
    assert run("unevaluated", optimizer={"lr": 0}, require=()).rollouts == still.rollouts
    learner = run("learner", training={"updates": 12, "prompts_per_update": 4, "micro_batch": 16})
    before, after = (sum(map(sum, found.rewards.values())) / 64 for found in (learner.before, learner.after))
    assert after > before + 0.15


def coin_tosses():
    return dataclasses.replace(Parts(), score=lambda task, completions: torch.rand(len(completions)).tolist())


def test_evaluation_leaves_a_random_rewards_generator_where_the_split_phase_has_it(tmp_path):
    arm = shallow_arm(require=("convergence",), evaluation={"samples_per_prompt": 1})
    assert_resumed_exactly(train(tmp_path, arm, parts="tests.trainer.test_phases:coin_tosses"))


def rewards_of(value):
    return dataclasses.replace(Parts(), score=lambda task, completions: [float(value)] * len(completions))


def test_training_stops_once_the_weights_are_not_finite_and_leaves_the_evidence(tmp_path):
    with pytest.raises(RlqualError, match=r"update 1 left .* not finite"):
        train(tmp_path, shallow_arm(), parts="tests.trainer.test_phases:rewards_of:nan")
    assert math.isnan(evidence_of(tmp_path, ()).continuous.steps[0].gradient_norm)


@pytest.fixture(scope="module")
def resumable(tmp_path_factory):
    """The job that would resume from a saved checkpoint."""
    jobs = jobs_of(tmp_path_factory.mktemp("split"), shallow_arm(training={"split_after": 1}))
    run_phase(jobs["split"])
    return jobs["resume"]


def edit_manifest(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_version_1(sample):
    tokens, start = sample["tokens"], sample["prompt_length"]
    old = {key: value for key, value in sample.items() if key not in ("prompt_length", "sampled")}
    ids = [[token for token in head if token >= 0] for head in sample["candidate_ids"]]
    logprobs = [own[: len(head)] for own, head in zip(sample["candidate_logprobs"], ids, strict=True)]
    heads = {"candidate_ids": ids, "candidate_logprobs": logprobs}
    return old | {"prompt_tokens": tokens[:start], "tokens": tokens[start:]} | heads


def test_a_checkpoint_of_version_1_brings_its_waiting_samples_back(tmp_path):
    jobs = jobs_of(tmp_path, shallow_arm(**LAGGED))
    for phase in PHASES[:2]:
        run_phase(jobs[phase])
    folder = jobs["split"].checkpoint_folder / "update-3"
    progress = json.loads((folder / "rank-0.json").read_text())
    for holder in (progress["pending"]["batch"], progress["pending"]["orders"][0]["reply"]):
        holder["samples"] = list(map(as_version_1, holder["samples"]))
    (folder / "rank-0.json").write_text(json.dumps(progress))
    files = {path.name: sha256_file(path) for path in folder.iterdir() if path.name != "manifest.json"}
    edit_manifest(version=1, files=files)(folder / "manifest.json")
    run_phase(jobs["resume"])
    assert_resumed_exactly(evidence_of(tmp_path))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("tensors.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-4] + b"oops"), "has changed"),
        ("rank-0.json", lambda path: path.unlink(), "rank-0.json: the checkpoint is damaged"),
        ("manifest.json", lambda path: path.write_text("[1"), "not a checkpoint's manifest"),
        ("manifest.json", lambda path: path.unlink(), "there is no checkpoint"),
        ("manifest.json", edit_manifest(version=3), "this release reads rlqual.checkpoint 2"),
        ("manifest.json", edit_manifest(workers=2), "is of 2 workers"),
    ],
)
def test_a_damaged_checkpoint_is_a_clear_error(tmp_path, resumable, file, damage, message):
    checkpoints = shutil.copytree(resumable.checkpoint_folder, tmp_path / "checkpoints")
    damage(checkpoints / "update-1" / file)
    with pytest.raises(RlqualError, match=message):
        run_phase(dataclasses.replace(resumable, checkpoint_folder=checkpoints, phase_folder=tmp_path / "resume"))


def test_a_checkpoint_that_cannot_be_written_leaves_nothing(tmp_path, monkeypatch):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    job = jobs_of(tmp_path, shallow_arm(training={"split_after": 1}))["split"]
    monkeypatch.setattr("rlqual.trainer.checkpoints.save_file", disk_full)
    with pytest.raises(RlqualError, match="cannot write the checkpoint"):
        run_phase(job)
    assert not list(job.checkpoint_folder.iterdir())


def out_of_memory():
    def fail(*_):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    return dataclasses.replace(Parts(), score_tokens=fail)


def test_running_out_of_memory_names_what_to_lower(tmp_path):
    with pytest.raises(RlqualError, match=r"ran out of memory. Lower training.micro_batch"):
        train(tmp_path, shallow_arm(), parts="tests.trainer.test_phases:out_of_memory")


def test_the_trainer_runs_on_a_host_with_only_torch_and_transformers(tmp_path):
    absent = ["ray", "dagster", "pydantic", "securesystemslib", "peft", "pyarrow", "psutil", "platformdirs"]
    code = (
        f"import pathlib, sys; sys.modules.update(dict.fromkeys({absent})); sys.path[:0] = {sys.path}\n"
        "import rlqual.gates.judgement; from tests.trainer.support import *\n"
        "arm = shallow_arm(training={'replay': True, 'updates': 2, 'split_after': 1})\n"
        f"assert_resumed_exactly(train(pathlib.Path({str(tmp_path)!r}), arm))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
