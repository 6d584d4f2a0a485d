"""Whether a receipt still speaks for a recipe: the same keys, packet, model, reward and source."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlqual.evidence.codec import to_json
from rlqual.packets import load_packet
from rlqual.pipelines.inputs import model_files, model_folder
from rlqual.recipe.loading import load_recipe
from rlqual.recipe.paths import packet_folder
from rlqual.recipe.schema import Arm
from rlqual.rewards import load_reward

_NAMES = {"packet": "the packet", "weight_files": "the weights", "reward": "the reward", "source": "rlqual's source"}
_UNSET = "(not set)"


def changes_since(predicate: dict[str, Any], recipe: str, overrides: Sequence[str] = ()) -> list[str]:
    """One sentence for each difference between a receipt's run and the recipe as it is today."""
    arms = load_recipe(recipe, overrides).arms
    qualified = (predicate.get("recipe") or {}).get("arms")
    if not qualified:
        return [f"the receipt is for a script, not for the recipe {recipe}"]
    changes = [f"arm {name} is not in the receipt" for name in arms if name not in qualified]
    changes += [f"the receipt's arm {name} is not in the recipe" for name in qualified if name not in arms]
    for name, arm in arms.items():
        if name in qualified:
            found = list(_changed_keys(qualified[name], to_json(arm))) or _changed_files(predicate, name, arm)
            changes += [f"arm {name}: {change}" for change in found]
    return changes


def current_digests(arm: Arm) -> dict[str, str]:
    """As a plan has them, but for those that need the model loaded."""
    from rlqual.models.locating import weight_files_sha256
    from rlqual.trainer.task import source_sha256

    return {
        "packet": load_packet(packet_folder(arm)).sha256,
        "weight_files": weight_files_sha256(model_folder(arm)),
        "reward": load_reward(arm.reward, Path.cwd()).sha256,
        "source": source_sha256(),
    }


def _changed_keys(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    before, after = dict(_portable(then)), dict(_portable(now))
    for key in {**before, **after}:
        if before.get(key, _UNSET) != after.get(key, _UNSET):
            yield f"{key} is {after.get(key, _UNSET)}, and was qualified as {before.get(key, _UNSET)}"


def _portable(keys: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys without their paths. What a path leads to is compared by digest, so a checkout may move."""
    for name, value in keys.items():
        key = prefix + name
        if key in ("allow_unmeasured", "accept"):  # these speak of the verdict, and not of the job
            continue
        if isinstance(value, dict):
            yield from _portable(value, f"{key}.")
        elif key in ("model.name", "model.lora.path", "reward") and value and os.path.isabs(value):  # noqa: PTH117
            yield key, f"the function {value.rpartition(':')[2]}" if key == "reward" else "a local folder"
        elif key != "packet":
            yield key, value


def _changed_files(predicate: dict[str, Any], name: str, arm: Arm) -> list[str]:
    signed = {**predicate.get("model_files", {}).get(name, {})}
    signed |= {_NAMES[key]: digest for key, digest in predicate["digests"][name].items() if key in _NAMES}
    today = model_files(arm, model_folder(arm)) | {_NAMES[key]: digest for key, digest in current_digests(arm).items()}
    return [
        f"{what} changed (SHA-256 {today.get(what, 'none')[:12]}, receipt {signed.get(what, 'none')[:12]})"
        for what in {**signed, **today}
        if signed.get(what) != today.get(what)
    ]
