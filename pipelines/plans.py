"""What a recipe would run: its inputs checked, the cheapest first, each arm's plan, and roughly what that takes."""

import gc
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from rlqual.errors import InputError, RlqualError
from rlqual.evidence.records import Plan
from rlqual.files import sha256_file
from rlqual.packets import Packet, load_packet, locate_packet
from rlqual.recipe.schema import Arm, Recipe
from rlqual.rewards import load_reward
from rlqual.rewards.shaping import parse_shaping
from rlqual.workers.resources import local_device

_BESIDE_WEIGHTS = ("*config.json", "*token*.json", "vocab.*", "merges.txt", "*.jinja", "*.model", "*.tiktoken")
_FLOAT = 4
_PROCESS_BYTES = 0.5e9  # Python, torch and transformers
_EVIDENCE_BYTES_PER_TOKEN = 250
_EVIDENCE_BYTES_PER_TENSOR = 256 * 48  # its probes in one update
_EVIDENCE_BYTES_PER_SAMPLE = 8000 * 3 * _FLOAT  # its own gradients, at the probes that the replay takes


@dataclass(frozen=True)
class PlannedArm:
    packet: Packet
    model_folder: Path
    plan: Plan


@dataclass(frozen=True)
class ModelFiles:
    """SHA-256 of what shapes a model beside its weight files: configuration, tokenizer and adapter."""

    sha256: dict[str, str]


def plan_recipe(recipe: Recipe, progress: Callable[[str], None], check_devices: bool = True) -> dict[str, PlannedArm]:
    packets = {name: load_packet(locate_packet(arm.packet)) for name, arm in recipe.arms.items()}
    for name, arm in recipe.arms.items():
        _check_rows(arm, packets[name])
    for arm in recipe.arms.values():
        if check_devices and arm.workers.address is None:
            local_device(arm.workers)
    return {name: _plan(name, arm, packets[name], progress) for name, arm in recipe.arms.items()}


def model_files(arm: Arm, folder: Path) -> dict[str, str]:
    files = {f"model/{path.name}": path for pattern in _BESIDE_WEIGHTS for path in folder.glob(pattern)}
    if arm.model.lora and arm.model.lora.path:
        files |= {f"adapter/{path.name}": path for path in Path(arm.model.lora.path).glob("adapter_*")}
    return {name: sha256_file(path) for name, path in sorted(files.items()) if path.is_file()}


def model_folder(arm: Arm) -> Path:
    """Downloads the model if need be, and tells the hub nothing else."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from rlqual.trainer.plan import locate_model

    return locate_model(arm)


def _check_rows(arm: Arm, packet: Packet) -> None:
    reward, shaping = load_reward(arm.reward, Path.cwd()), parse_shaping(arm.shaping)
    for row in [*packet.train, *packet.heldout]:
        try:
            reward.check_row(row.fields)
            shaping.check_row(row.fields)
        except RlqualError as error:
            raise InputError(f"{packet.folder}, prompt {row.id}: {error}") from None


def _plan(name: str, arm: Arm, packet: Packet, progress: Callable[[str], None]) -> PlannedArm:
    progress(f"{name}: fetching and hashing {arm.model.name}")
    folder = model_folder(arm)
    from rlqual.tensors.memory import release_freed_memory
    from rlqual.trainer.plan import plan_arm

    planned = PlannedArm(packet, folder, plan_arm(arm, packet, folder))
    gc.collect()  # the model
    release_freed_memory()
    return planned


def estimate(recipe: Recipe, out: Path | None) -> dict[str, Any]:
    """Checks every input as a run would, but for GPUs: the plan may be for another machine."""
    planned = plan_recipe(recipe, lambda text: None, check_devices=False)
    arms = {name: _estimate_arm(arm, planned[name]) for name, arm in recipe.arms.items()}
    where = (out or Path("runs")).absolute()
    return {
        "recipe": recipe.name,
        "arms": arms,
        "disk_bytes": sum(arm["checkpoint_bytes"] + arm["evidence_bytes"] for arm in arms.values())
        + max(arm["export_bytes"] for arm in arms.values()),
        "free_disk_bytes": shutil.disk_usage(next(path for path in (where, *where.parents) if path.exists())).free,
        "free_memory_bytes": psutil.virtual_memory().available,
    }


def describe(plan: dict[str, Any]) -> str:
    lines = [f"Plan for {plan['recipe']}. Its inputs are valid; nothing was trained, and the sizes are estimates."]
    for name, arm in plan["arms"].items():
        lines += [
            "",
            f"{name}: {arm['model']}, {arm['parameters']:,} parameters ({arm['trainable_parameters']:,} trained), "
            f"{arm['workers']} worker(s) on {arm['device']}",
            *(f"  {phase:<11} {work}" for phase, work in arm["phases"].items()),
            f"  memory      {_size(arm['memory_bytes'])} for each worker, of which {_size(arm['activation_bytes'])} "
            "grows with training.micro_batch",
            f"  disk        {_size(arm['checkpoint_bytes'])} checkpoint, {_size(arm['evidence_bytes'])} evidence, "
            f"{_size(arm['export_bytes'])} export and {_size(arm['snapshot_bytes'])} snapshots (neither kept)",
            f"  pins        model.sha256: {arm['digests']['weight_files']}",
            f"              training.source_sha256: {arm['digests']['source']}",
        ]
        if arm["device"] == "cpu" and arm["memory_bytes"] * arm["workers"] > plan["free_memory_bytes"]:
            lines.append(f"  This machine has only {_size(plan['free_memory_bytes'])} of memory free.")
    enough = "" if plan["disk_bytes"] < plan["free_disk_bytes"] else " That is not enough."
    lines += ["", f"Disk: {_size(plan['disk_bytes'])} of {_size(plan['free_disk_bytes'])} free.{enough}"]
    return "\n".join(lines)


def _estimate_arm(arm: Arm, planned: PlannedArm) -> dict[str, Any]:
    from safetensors import safe_open

    from rlqual.models.folders import weight_files

    sizes = []
    for path in weight_files(planned.model_folder):
        with safe_open(path, framework="numpy") as file:
            sizes += [math.prod(file.get_slice(name).get_shape()) for name in file.keys()]  # noqa: SIM118
    declared = planned.plan.declared
    assert declared is not None
    parameters, trained = sum(sizes), declared.model.trainable_parameters or 0
    training, sampling, workers = arm.training, arm.sampling, arm.workers
    samples = training.prompts_per_update * sampling.samples_per_prompt
    length = max(map(len, planned.plan.inputs.prompt_tokens.values())) + sampling.max_new_tokens
    moments = 2 * trained if arm.optimizer.name == "adamw" else 0
    reference = trained if arm.objective.kl_beta else 0
    state = (parameters + trained + moments + reference) / (workers.count if workers.sharding == "fsdp2" else 1)
    copies = parameters * (1 + (sampling.own_weights or sampling.lag > 0))  # the export; a sampler's
    activations = _activation_bytes(arm, planned, declared.model.loops, length)
    per_update = samples * length * _EVIDENCE_BYTES_PER_TOKEN + workers.count * len(sizes) * _EVIDENCE_BYTES_PER_TENSOR
    heldout, last, split = len(planned.packet.heldout), training.updates, training.split_after
    return {
        "model": arm.model.name,
        "parameters": parameters,
        "trainable_parameters": trained,
        "workers": workers.count,
        "device": _device(arm),
        "phases": {
            "continuous": f"{_updates(1, last)} of {samples} samples each, then {heldout} held-out prompts",
            "split": f"{_updates(1, split)}, then a checkpoint",
            "resume": f"{_updates(split + 1, last)} in new processes, then the held-out prompts and an export",
        },
        "memory_bytes": int(_PROCESS_BYTES + _FLOAT * (state + copies) + activations),
        "activation_bytes": activations,
        "checkpoint_bytes": _FLOAT * (trained + moments),
        "snapshot_bytes": 2 * _FLOAT * trained * training.replay,
        "export_bytes": _FLOAT * parameters,
        "evidence_bytes": 2 * last * per_update + 2 * samples * _EVIDENCE_BYTES_PER_SAMPLE * training.replay,
        "digests": planned.plan.inputs.hashes,
    }


def _activation_bytes(arm: Arm, planned: PlannedArm, loops: int, length: int) -> int:
    """Of a padded micro-batch at full length; shared prefixes and early stops need less."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(planned.model_folder).get_text_config()
    hidden, layers = config.hidden_size, config.num_hidden_layers
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    first, _ = arm.model.loop_layers or (layers - 4, layers - 3)
    passes = layers * loops if config.model_type == "ouro" else layers + (loops - 1) * (layers - first)
    samples = arm.training.prompts_per_update * arm.sampling.samples_per_prompt
    rows = min(arm.training.micro_batch, math.ceil(samples / arm.workers.count))
    logits = arm.sampling.max_new_tokens * config.vocab_size * (2 + (loops if arm.objective.name == "rltt" else 1))
    width = _FLOAT if arm.model.dtype == "float32" else _FLOAT // 2
    kept = (16 if config.model_type == "ouro" else 11) * hidden + 4 * inner  # Ouro has four norms a layer, not two
    return int(rows * (length * passes * kept * width + logits * _FLOAT))


def _device(arm: Arm) -> str:
    if arm.workers.address:
        return f"the cluster at {arm.workers.address}"
    return local_device(arm.workers) if arm.workers.device == "auto" else arm.workers.device


def _updates(first: int, last: int) -> str:
    return f"update {first}" if first == last else f"updates {first}-{last}"


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"
