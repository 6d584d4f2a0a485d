"""Real verl, on a Ray cluster that is running already, in an environment that has no rlqual."""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
import torch

from rlqual.evidence.records import Waivers
from rlqual.receipts import verify
from rlqual.tensors.fingerprints import fingerprints
from tests.check.support import OFFLINE, check_in, run_plainly, warm
from tests.stacks.support import SHIMS, python_of, word_model
from tests.stacks.verl_jobs import ACTOR, FAULTS, HEALTHY, TOOL, USUAL, Job
from tests.support.runs import shared_key

pytestmark = pytest.mark.stack
ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "VERL_ENGINE_DEVICE": "cuda",
}


@pytest.fixture(scope="module")
def living_actors():
    """Starts the cluster, and gives a function that names its actors."""
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, OFFLINE | ON_LOOPBACK):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # else Ray asks cloud metadata services
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
        command, pipes = [python_of("verl"), SHIMS / "ray_head.py", home], {"stdin": -1, "stdout": -1, "text": True}
        with subprocess.Popen(command, env=os.environ | {"HOME": home}, **pipes) as head:
            os.environ["RAY_ADDRESS"] = head.stdout.readline().strip()

            def ask():
                print(file=head.stdin, flush=True)
                return json.loads(next(line for line in head.stdout if line.startswith("[")))

            yield ask


def command_for(folder, job, cold=False):
    """Unless it is `cold`, every process of the job is a fork that has its imports already."""
    for name, numbers in (("train", range(40)), ("val", range(100, 104))):
        prompts = [[{"role": "user", "content": f"Say {'ae'[n % 2]} {n**2} times"}] for n in numbers]
        rows = [{"prompt": own, "data_source": "words", "reward_model": {"ground_truth": ""}} for own in prompts]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{name}.parquet")
    for name, text in {"reward.py": job.reward, "tool.py": TOOL, "plugin.py": job.plugin}.items():
        (folder / name).write_text(text)
    shared = {"PYTHONPATH": f"{SHIMS}:{folder}", "VERL_USE_EXTERNAL_MODULES": "cpu_verl,plugin"}
    python = [python_of("verl")] if cold else warm(python=python_of("verl"))[:-1]
    overrides = [f"+ray_kwargs.ray_init.runtime_env.env_vars.{name}='{value}'" for name, value in shared.items()]
    overrides += [] if cold else [f"+ray_kwargs.ray_init.runtime_env.py_executable='{' '.join(python)}'"]
    overrides += [f"actor_rollout_ref.model.path={word_model('plain' if 'tool' in job.overrides else None)}"]
    # The cluster's workers do not start in the job's folder.
    for word in f"{USUAL} {job.overrides}".split():
        is_path = word.endswith((".py", ".parquet", "=checkpoints", "=dumps"))
        overrides.append(word.replace("=", f"={folder}/") if is_path else word)
    return [*python, "-m", "verl.trainer.main_ppo", *overrides]


def check_job(folder, job, living_actors, cold=False, quick=False):
    checked = check_in(folder, command_for(folder, job, cold), waivers=Waivers(quick=quick), timeout=900)
    deadline = time.monotonic() + 20
    while (actors := living_actors()) and time.monotonic() < deadline:
        time.sleep(0.5)
    assert not actors
    assert not {"checkpoints", "outputs", "dumps"} & {path.name for path in folder.iterdir()}
    return checked


def keep(name, folder, *left_out):
    """With RLQUAL_KEEP set to a folder, the evidence is saved there, for store_verl.py."""
    if kept := os.environ.get("RLQUAL_KEEP"):
        shutil.copytree(
            folder, Path(kept, name), dirs_exist_ok=True, ignore=shutil.ignore_patterns("checkpoints", *left_out)
        )


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_qualifies(tmp_path, living_actors, name):
    checked = check_job(tmp_path, HEALTHY[name], living_actors)
    keep(name, checked.folder)
    checked.assert_healthy()
    assert verify(checked.folder, [shared_key().public_path]).accepted
    pins = (checked.folder / "evidence/script/pins.json").read_text()
    assert all(file in pins for file in ("train.parquet", "val.parquet", "reward.py"))
    assert ("pylatexenc" in pins) == (name == "lora")  # which only its reward imports
    assert checked.arm.continuous.workers[0].start.inputs.hashes["configuration"]
    samples = [sample for batch in checked.arm.continuous.batches for sample in batch.samples]
    assert any(len(sample.spans) > 1 for sample in samples) == (name == "tools")
    assert any(sample.is_spare for sample in samples) == (name == "dapo")
    assert len(checked.arm.resume.workers) == 1 + (name in ("two-workers", "fsdp-1"))
    assert checked.gate("sampler-weights")["measured"]["coverage"]["tensors"]["compared"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_rejected_at_its_gate(tmp_path, living_actors, name):
    job = FAULTS[name]
    checked = check_job(tmp_path, job, living_actors, quick=job.gate != "resume-recovery")
    keep(name, checked.folder)
    checked.assert_rejected(job.gate, job.cause)
    assert checked.judgement.failures[0].gate == job.gate


def test_with_one_row_order_the_weights_are_those_of_a_run_without_the_check(tmp_path, living_actors):
    """verl's order of rows is a race, which the plug-in settles, in both runs."""
    plugin = """
import transfer_queue
from verl.trainer.ppo.v1.trainer_base import PPOTrainer

def in_order(self, batch, balance=PPOTrainer._balance_batch, **keywords):
    rows = transfer_queue.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=["input_ids"])
    batch.reorder(sorted(range(len(batch.keys)), key=lambda at: rows["input_ids"][at].tolist()))
    return balance(self, batch, **keywords)

PPOTrainer._balance_batch = in_order
"""
    job = Job("trainer.rollout_data_dir=dumps", plugin=plugin)
    checked = check_job(tmp_path, job, living_actors)
    checked.assert_healthy()
    assert checked.gate("resume-recovery")["measured"]["bit_for_bit"]
    (tmp_path / "verl.log").write_text(run_plainly(tmp_path, command_for(tmp_path, job)).stdout)
    keep("files", tmp_path, "run-*", "outputs", "*.py", "*.parquet")
    saved = torch.load(tmp_path / "checkpoints/global_step_4/actor/model_world_size_1_rank_0.pt", weights_only=False)
    plain = fingerprints({name: tensor._local_tensor for name, tensor in saved.items()})
    assert plain == checked.arm.resume.steps[-1].shares[0].state.weights


def test_it_leaves_the_queue_of_another_job_alone(tmp_path, living_actors):
    holder = """
import ray
ray.init()
queue = ray.remote(type("Queue", (), {})).options(name="TransferQueueController", namespace="transfer_queue").remote()
print("ready", flush=True)
input()
"""
    with subprocess.Popen([python_of("verl"), "-c", holder], stdin=-1, stdout=-1, text=True) as other:
        assert "ready\n" in other.stdout
        checked = check_in(tmp_path, command_for(tmp_path, Job()))
        other.communicate("\n")
    assert "another verl job is running" in checked.broke_off


@pytest.mark.parametrize(
    ("overrides", "unmeasured", "reason"),
    [
        (
            "algorithm.adv_estimator=gae critic.model.path={} critic.strategy=fsdp2 critic.ppo_mini_batch_size=4 "
            "critic.ppo_micro_batch_size_per_gpu=4 +critic.model.override_config.attn_implementation=sdpa "
            "critic.model.use_remove_padding=False",
            "advantage-replay",
            "no reference for a critic",
        ),
        (
            f"trainer.n_gpus_per_node=2 {ACTOR}.fsdp_config.ulysses_sequence_parallel_size=2 "
            "actor_rollout_ref.model.use_remove_padding=True",
            "gradient-replay",
            "ulysses_sequence_parallel_size=1",
        ),
    ],
    ids=["a critic", "Ulysses"],
)
def test_what_has_no_reference_is_inconclusive(tmp_path, living_actors, overrides, unmeasured, reason):
    checked = check_job(tmp_path, Job(overrides.format(word_model())), living_actors, quick=True)
    assert (checked.verdict, checked.broke_off) == ("inconclusive", ""), repr(checked)
    assert reason in checked.gate(unmeasured)["cause"]
    measured = {"input-audit", "mixed-reward-groups", "data-ledger", "token-ledger", "reward-replay"}
    assert checked.having("pass") >= measured, repr(checked)
