"""Digests of everything that a qualification depends on. They follow content, never a file's date."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlqual.errors import InputError, RlqualError
from rlqual.evidence.codec import read_record, to_json, write_record
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import PHASES
from rlqual.files import package_versions, source_sha256
from rlqual.guard.places import cache_home
from rlqual.models.folders import TINY_MODELS, locate, weight_files
from rlqual.packets.packet import MANIFEST, SPLITS, locate_packet
from rlqual.pipelines.differences import Differences, compare
from rlqual.pipelines.digests import file_pin
from rlqual.pipelines.folders import read_header
from rlqual.pipelines.pins import Pins, pins_record
from rlqual.pipelines.plans import model_files
from rlqual.pipelines.standing import ledger
from rlqual.recipe.schema import Arm, Recipe
from rlqual.redaction import seal, without_secrets
from rlqual.rewards import neighbours
from rlqual.workers.bundle import reward_file

Fingerprint = dict[str, str]  # by what it covers: recipe, packet, weights, reward, source, packages
_PINS_PART = "what the job reads"


def files_digest(paths: Iterable[Path], root: Path) -> str:
    """A large file is read again only after it was written, so that a sensor can watch weights every minute."""
    try:
        return digest({os.path.relpath(path, root): file_pin(path) for path in paths})
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}.") from None


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def changed(before: Fingerprint, now: Fingerprint) -> list[str]:
    return [part for part in {**now, **before} if before.get(part) != now.get(part)]


def recipe_fingerprint(recipe: Recipe) -> Fingerprint:
    arms = [recipe.arms[name] for name in sorted(recipe.arms)]
    packets = (locate_packet(arm.packet) for arm in arms)
    return {
        "recipe": digest(to_json(recipe)),
        "packet": digest([files_digest((folder / name for name in (MANIFEST, *SPLITS)), folder) for folder in packets]),
        "weights": digest([_model(arm) for arm in arms]),
        "reward": digest([python_file(file) for file in filter(None, (reward_file(arm.reward) for arm in arms))]),
        **installation(),
    }


def installation() -> Fingerprint:
    return {"source": source_sha256(), "packages": digest(package_versions())}


def python_file(path: Path) -> str:
    """With the modules beside it that it imports. None of it is run."""
    try:
        sha256 = neighbours.source_sha256(source := path.read_bytes(), path)
        return sha256 if without_secrets(path.name, source) == source else seal(sha256)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}.") from None


def _model(arm: Arm) -> object:
    adapter = Path(arm.model.lora.path) if arm.model.lora and arm.model.lora.path else None
    adapted = files_digest(filter(Path.is_file, adapter.glob("adapter_*")), adapter) if adapter else None
    if arm.model.name in TINY_MODELS:  # built from the source
        return adapted
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    folder = locate(arm.model.name, arm.model.revision)
    return [files_digest(weight_files(folder), folder), model_files(Arm(), folder), adapted]


@dataclass(frozen=True)
class _LastPins:
    """A run must leave the fingerprint as it found it, so its mark stays until something differs from its pins."""

    mark: str  # under which the run began
    pins: dict[str, Pins]  # by arm


def pins_fingerprint(subject: str) -> Fingerprint:
    """Follows what a partition's last run pinned, which no reading of its file can tell."""
    try:
        last = read_record(_last_pins_file(subject), _LastPins)
    except RlqualError:
        return {}
    found = Differences()
    for pins in last.pins.values():
        compare(pins, Path(pins.home), found)
    mark = digest([last.mark, found.states]) if found.changes else last.mark
    return {_PINS_PART: mark} if mark else {}


def remember_pins(subject: str, folder: RunFolder, phase: str) -> None:
    origin, arms = ledger.origin_of(folder), read_header(folder).arms
    if phase == PHASES[-1] and origin is not None and not origin.overrides:
        with suppress(RlqualError, OSError):
            pins = {arm: read_record(file, Pins) for arm in arms if (file := pins_record(folder, arm)).exists()}
            if pins or _last_pins_file(subject).exists():
                write_record(_last_pins_file(subject), _LastPins(origin.fingerprint.get(_PINS_PART, ""), pins))


def _last_pins_file(subject: str) -> Path:
    return cache_home() / "rlqual" / "pins" / f"{digest(subject)}.json"
