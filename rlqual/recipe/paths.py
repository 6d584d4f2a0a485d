"""Makes the paths in an arm absolute, and refuses those that lead nowhere."""

import re
from dataclasses import replace
from pathlib import Path

from rlqual.errors import InputError
from rlqual.packets import locate_packet
from rlqual.recipe.document import Entry
from rlqual.recipe.schema import Arm
from rlqual.rewards import resolve_reward

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def resolve_paths(arm: Arm, tree: Entry) -> Arm:
    model = arm.model
    if entry := tree.get("model", "name"):
        folder = _find(entry, holding="config.json")
        if folder is None and not _HUB_NAME.fullmatch(model.name):
            raise InputError(
                f"{entry.where}: `model.name` is neither a hub name nor a folder with a config.json: {_first(entry)}."
            )
        if folder is not None and not entry.source.shipped:
            model = replace(model, name=str(folder))
    if model.lora and model.lora.path is not None and (entry := tree.get("model", "lora", "path")):
        if (folder := _find(entry, holding="adapter_config.json")) is None:
            raise InputError(f"{entry.where}: `model.lora.path`: there is no adapter_config.json in {_first(entry)}.")
        model = replace(model, lora=replace(model.lora, path=str(folder)))
    packet, reward = tree.get("packet"), tree.get("reward")
    return replace(
        arm,
        model=model,
        packet=_packet(packet) if packet else arm.packet,
        reward=_reward(reward) if reward else arm.reward,
    )


def _packet(entry: Entry) -> str:
    """A shipped packet keeps its name, so that the resolved recipe does not depend on where rlqual is installed."""
    name: str = entry.value
    folder = _find(entry, holding="manifest.json")
    if folder is not None and not (name == Arm.packet and entry.source.shipped):
        return str(folder)
    try:
        locate_packet(name, entry.source.bases[0])
    except InputError as error:
        raise InputError(f"{entry.where}: {error}") from None
    return name


def packet_folder(arm: Arm) -> Path:
    """A resolved packet is an absolute path or a shipped name, which no folder beside this file can shadow."""
    return locate_packet(arm.packet, Path(__file__).parent)


def _reward(entry: Entry) -> str:
    errors = []
    for base in entry.source.bases:
        try:
            return resolve_reward(entry.value, base)
        except InputError as error:
            errors.append(error)
    raise InputError(f"{entry.where}: {errors[0]}")


def _find(entry: Entry, holding: str) -> Path | None:
    for base in entry.source.bases:
        try:
            folder = (base / Path(entry.value).expanduser()).resolve()
            if (folder / holding).is_file():
                return folder
        except (OSError, ValueError, RuntimeError):
            continue
    return None


def _first(entry: Entry) -> str:
    return str(entry.value if entry.value.startswith("~") else entry.source.bases[0] / entry.value)
