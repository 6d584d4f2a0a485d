"""Checks a recipe's inputs, the cheapest first, and plans each arm."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rlqual.errors import InputError, RlqualError
from rlqual.evidence.records import Plan
from rlqual.files import sha256_file
from rlqual.packets import Packet, load_packet
from rlqual.recipe.paths import packet_folder
from rlqual.recipe.schema import Arm, Recipe
from rlqual.rewards import load_reward
from rlqual.rewards.shaping import parse_shaping
from rlqual.workers.resources import local_device

_BESIDE_WEIGHTS = ("*config.json", "*token*.json", "vocab.*", "merges.txt", "*.jinja", "*.model", "*.tiktoken")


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
    packets = {name: load_packet(packet_folder(arm)) for name, arm in recipe.arms.items()}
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
    from rlqual.trainer.plan import plan_arm

    return PlannedArm(packet, folder, plan_arm(arm, packet, folder))
