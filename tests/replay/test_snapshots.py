"""What replay costs in disk and memory, and finishing it later."""

import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

from rlqual import receipts
from rlqual.adapters.script.replay import Interpreter
from rlqual.capture.snapshots import Snapshots
from rlqual.errors import RlqualError
from rlqual.evidence.records import Outcome
from rlqual.evidence.snapshots import Architecture
from rlqual.models.stock import build
from rlqual.tensors.shards import TensorSource
from tests.check.support import replaying_as, run_plainly, warm
from tests.replay.support import check_loop
from tests.support.cli import rlqual
from tests.support.runs import shared_key
from tests.support.shared import made_once

SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "eos_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONFIGS = {
    "dense": transformers.LlamaConfig(**SIZES),
    "experts": transformers.Qwen3MoeConfig(**SIZES, **EXPERTS),
    "pickled": transformers.LlamaConfig(**SIZES),
    "large": transformers.LlamaConfig(
        **SIZES | {"hidden_size": 512, "intermediate_size": 1200, "initializer_range": 0.02}
    ),
}


def saved_model(folder, kind="dense"):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]).save_pretrained(folder)
    if kind == "pickled":
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    return folder


def check_without_replay(folder, words, **options):
    with mock.patch("rlqual.pipelines.check.run_replay", return_value=Outcome("broken", "it does not fit")):
        return check_loop(folder, words, **options)


def written(folder):
    """By version, the names of its tensors."""
    versions = {}
    for path in folder.glob("checkpoints/.snapshots/script/continuous/rank-*/weights-*"):
        with safe_open(path, "pt") as file:
            versions.setdefault(int(path.name.split("-")[1]), set()).update(key.split()[0] for key in file.keys())  # noqa: SIM118
    return versions


def replay(folder, *flags):
    with replaying_as(warm()):
        return rlqual("replay", folder, "--json", "--key", shared_key().path, *flags)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("experts", "lora"),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [("dense", "lora bfloat16-weights"), ("pickled", "lora"), ("dense", "lora fsdp")]
        ),
    ],
)
def test_a_lora_run_writes_its_adapter_alone(tmp_path, kind, words):
    checked = check_without_replay(tmp_path, words, model=saved_model(tmp_path / "model", kind), quick=True)
    names = set().union(*written(checked.folder).values())
    assert len(names) == 8
    assert all("lora_" in name for name in names)
    assert replay(checked.folder).returncode == 0


def test_a_frozen_tensor_that_the_script_changed_is_written(tmp_path):
    checked = check_without_replay(tmp_path, "lora edited-base", model=saved_model(tmp_path / "model"), quick=True)
    assert [name for name in written(checked.folder)[0] if "lora_" not in name] == [
        "base_model.model.model.norm.weight"
    ]
    assert replay(checked.folder).returncode == 0


@pytest.mark.long
def test_a_large_model_writes_two_versions_in_the_dtype_of_its_forward_pass(tmp_path):
    model = saved_model(tmp_path / "model", "large")
    checked = check_without_replay(tmp_path, "bfloat16 two-passes", model=model, quick=True, updates=4)
    assert sorted(written(checked.folder)) == [1, 2]
    size = sum(path.stat().st_size for path in checked.folder.glob("checkpoints/.snapshots/**/weights-*"))
    assert size == pytest.approx((model / "model.safetensors").stat().st_size, rel=0.02)
    order = checked.arm.continuous.order
    assert (order.rollouts, order.updates) == ([1, 2], [1, 2])


@pytest.fixture
def waiting(tmp_path):
    """A copy, in another place, of a run whose replay did not fit. Its model has moved too."""

    def fill(folder):
        checked = check_without_replay(folder, "lora kl", model=saved_model(folder / "model"))
        assert checked.having("unmeasured") == {"convergence", "logprob-agreement", "gradient-replay"}
        assert "it does not fit. `rlqual replay DIR`" in checked.gate("gradient-replay")["cause"]
        checked.folder.rename(folder / "run")
        (folder / "model").rename(folder / "moved")

    shutil.copytree(made_once("waiting-for-replay", fill), tmp_path, dirs_exist_ok=True)
    return tmp_path / "run"


def verified(folder):
    return receipts.verify(folder, [shared_key().public_path], strict=True)


def test_replay_finishes_a_run_elsewhere(waiting):
    assert not verified(waiting).accepted
    lacking = replay(waiting)
    assert (lacking.returncode, verified(waiting).intact) == (3, True)
    assert "--model" in lacking.stdout

    finished = replay(waiting, "--model", waiting.with_name("moved"))
    assert (finished.returncode, json.loads(finished.stdout)["waived"]) == (0, [])
    assert verified(waiting).accepted
    assert written(waiting) == {}
    assert len(list(waiting.glob("attempts/receipt-*/receipt.dsse.json"))) == 2
    assert verified(waiting).predicate["phases"]["script"]["continuous"]["replay"]["snapshots"]

    receipt = (waiting / receipts.RECEIPT).read_bytes()
    assert replay(waiting).returncode == 0
    assert (waiting / receipts.RECEIPT).read_bytes() == receipt


def test_replay_takes_no_other_weights_and_no_changed_file(waiting):
    moved, snapshots = waiting.with_name("moved"), waiting / "checkpoints/.snapshots"
    other = transformers.AutoModelForCausalLM.from_pretrained(moved)
    other.model.norm.weight.data[0] += 1e-3
    other.save_pretrained(waiting.with_name("other"))
    refused = replay(waiting, "--model", waiting.with_name("other"))
    assert refused.returncode == 3
    assert "model.norm.weight) in" in refused.stdout

    next(snapshots.rglob("weights-1-*")).write_bytes(b"other")
    assert "is not the snapshot that was taken" in replay(waiting, "--model", moved).stdout
    shutil.rmtree(snapshots)
    assert (gone := replay(waiting)).returncode == 2
    assert "the snapshots are gone" in gone.stderr
    (waiting / "evidence/script/continuous/rank-0/update-0001.json").write_text("{}")
    assert "damaged evidence" in replay(waiting).stderr


def test_replay_signs_only_what_a_trusted_key_signed(waiting, tmp_path_factory):
    stranger = receipts.generate_keys(tmp_path_factory.mktemp("keys"))
    refused = replay(waiting, "--key", stranger.path)
    assert (refused.returncode, "--signed-by" in refused.stderr) == (2, True)
    with mock.patch("platform.node", return_value="larger"):
        replay(waiting, "--key", stranger.path, "--signed-by", shared_key().public_path)
    predicate = receipts.verify(waiting, [stranger]).predicate
    assert predicate["hardware"]["host"] != predicate["replay_hardware"]["host"] == "larger"
    (waiting / "summary.md").write_text("Qualified.")
    assert "summary.md was changed after signing" in replay(waiting, "--key", stranger.path).stderr


def test_replay_runs_no_interpreter_that_a_run_folder_names(waiting):
    with mock.patch("rlqual.pipelines.late_replay.run_replay", return_value=Outcome("broken")) as run:
        replay(waiting)
    assert run.call_args.args[2] == Interpreter(sys.executable, (), {})


def test_a_record_names_no_code():
    config = CONFIGS["dense"].to_dict() | {"auto_map": {"AutoModel": "x--y.Z"}, "_attn_implementation": "hub/kernel"}
    model = build(Architecture("LlamaForCausalLM", json.dumps(config), "hub/kernel"))
    assert (model.config._attn_implementation, hasattr(model.config, "auto_map")) == ("eager", False)
    with pytest.raises(RlqualError, match="no model of transformers"):
        build(Architecture("set_seed", json.dumps(config), "eager"))


def test_the_room_for_snapshots_is_asked_for_before_training(tmp_path):
    snapshots = Snapshots(tmp_path, TensorSource(torch.nn.Linear(1000, 1000)), "")
    assert re.findall(r"\d+ MB", snapshots.require_room(None)) == ["8 MB", "12 MB", "4 MB"]
    full = mock.patch("shutil.disk_usage", return_value=SimpleNamespace(free=7e6))
    with full, pytest.raises(RlqualError, match=r"need 8 MB .* and 7 MB are free"):
        snapshots.require_room(None)


@pytest.mark.long
def test_capture_at_seven_billion_parameters_gathers_nothing(tmp_path):
    script = Path(__file__).with_name("seven_billion.py")
    found = json.loads(run_plainly(tmp_path, [sys.executable, script, tmp_path]).stdout)
    assert found["parameters"] > 6.7e9
    assert found["largest"] <= 32_000 * 4096 // 256 < 4096 * 4096 == found["largest_with_a_gather"]  # its own shard
    assert (found["collectives"], found["tensor_elements_sent"]) == ([], 0)
