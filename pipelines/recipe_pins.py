"""Whether a receipt still speaks for a recipe: the same keys, packet, model, reward and source."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlqual.evidence.codec import to_json, write_record
from rlqual.evidence.layout import RunFolder
from rlqual.files import package_versions, source_sha256
from rlqual.guard.journal import stamp
from rlqual.packets import load_packet, locate_packet
from rlqual.pipelines.differences import Differences, compare, compare_versions
from rlqual.pipelines.digests import cached_sha256
from rlqual.pipelines.folders import read_or_none
from rlqual.pipelines.pins import Pins, collect, journal_of, pins_record, read_journal
from rlqual.pipelines.plans import model_files, model_folder
from rlqual.recipe.schema import Arm
from rlqual.redaction import without_secrets
from rlqual.rewards import load_reward
from rlqual.rewards.neighbours import neighbours
from rlqual.workers.bundle import reward_file

_NAMES = {"packet": "the packet", "weight_files": "the weights", "reward": "the reward", "source": "rlqual's source"}
_NOT_TRAINING = ("rlqual", "ray", "dagster", "trl")
_UNSET = "(not set)"


def compare_recipe(
    folder: Path, predicate: dict[str, Any], recipe: str, overrides: Sequence[str], found: Differences
) -> None:
    """Adds each difference between a receipt's run and the recipe as it is today."""
    from rlqual.recipe.loading import load_recipe  # only this needs pydantic

    arms = load_recipe(recipe, overrides).arms
    qualified = (predicate.get("recipe") or {}).get("arms")
    if not qualified:
        found.changes.append(f"the receipt is for a script, not for the recipe {recipe}")
        return
    found.changes += [f"arm {name} is not in the receipt" for name in arms if name not in qualified]
    found.changes += [f"the receipt's arm {name} is not in the recipe" for name in qualified if name not in arms]
    for name, arm in arms.items():
        if name in qualified:
            before = len(found.changes)
            for what, change in _changed_keys(qualified[name], to_json(arm)):
                found.add(what, f"arm {name}: {change}")
            if len(found.changes) == before:
                for what, change in _changed_files(predicate, name, arm):
                    found.add(what, f"arm {name}: {change}")
                _compare_reward(RunFolder(folder), name, arm, found)
    signed = {name: version for name, version in predicate.get("packages", {}).items() if name not in _NOT_TRAINING}
    compare_versions(signed, package_versions(), found)


def write_reward_pins(folder: RunFolder, name: str, arm: Arm) -> None:
    """What the user's reward read in the workers. The plan has the digests of all else."""
    if script := reward_file(arm.reward):
        seen = read_journal(journal_of(folder, name))
        if arm.workers.address:  # the workers have their own environment, and may have their own files
            seen["unseen"]["the variables, packages and unshared files of the cluster's nodes"] = ""
            shared = {file: first for file, first in seen["read"].items() if stamp(file) == first}
            seen["read"] = {file: first for file, first in shared.items() if "/runtime_resources/" not in file}
            seen["variable"], seen["python"] = {}, {}
        seen["script"] = {str(script): ""}
        with suppress(OSError):  # the plan's digest leaves secrets out, and a pin seals them
            for source in (script, *neighbours(script.read_bytes(), script)):
                if without_secrets(source.name, content := source.read_bytes()) != content:
                    seen["read"].setdefault(str(source), stamp(str(source)))
        write_record(pins_record(folder, name), collect(seen, folder.path, script.parent))


def _compare_reward(folder: RunFolder, name: str, arm: Arm, found: Differences) -> None:
    if script := reward_file(arm.reward):
        if pins := read_or_none(pins_record(folder, name), Pins):
            compare(pins, script.parent, found, {pins.script or "": script})
        else:
            found.not_compared.append("the files and variables that the reward reads, which the receipt does not pin")


def _changed_keys(then: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, str]]:
    before, after = dict(_portable(then)), dict(_portable(now))
    for key in {**before, **after}:
        if before.get(key, _UNSET) != after.get(key, _UNSET):
            yield key, f"{key} is {after.get(key, _UNSET)}, and was qualified as {before.get(key, _UNSET)}"


def _portable(keys: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys without their paths. What a path leads to is compared by digest, so a checkout may move."""
    for name, value in keys.items():
        key = prefix + name
        if key in ("allow_unmeasured", "accept", "workers.stall_seconds"):  # of the check, and not of the job
            continue
        if isinstance(value, dict):
            yield from _portable(value, f"{key}.")
        elif key in ("model.name", "model.lora.path", "reward") and value and os.path.isabs(value):  # noqa: PTH117
            yield key, f"the function {value.rpartition(':')[2]}" if key == "reward" else "a local folder"
        elif key != "packet":
            yield key, value


def _changed_files(predicate: dict[str, Any], name: str, arm: Arm) -> list[tuple[str, str]]:
    """The plan's digests that need the model loaded are left out."""
    from rlqual.models.folders import weight_files_sha256

    signed = {**predicate.get("model_files", {}).get(name, {})}
    signed |= {_NAMES[key]: digest for key, digest in predicate["digests"][name].items() if key in _NAMES}
    today = model_files(arm, model_folder(arm)) | {
        _NAMES["packet"]: load_packet(locate_packet(arm.packet)).sha256,
        _NAMES["weight_files"]: weight_files_sha256(model_folder(arm), cached_sha256),
        _NAMES["reward"]: load_reward(arm.reward, Path.cwd()).sha256,
        _NAMES["source"]: source_sha256(),
    }
    return [
        (what, f"{what} changed (SHA-256 {today.get(what, 'none')[:12]}, receipt {signed.get(what, 'none')[:12]})")
        for what in {**signed, **today}
        if signed.get(what) != today.get(what)
    ]
