"""Digests of everything that a qualification depends on. They follow content, never a file's date."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from rlqual.errors import InputError
from rlqual.evidence.codec import to_json
from rlqual.files import source_sha256
from rlqual.models.folders import TINY_MODELS, locate, weight_files
from rlqual.packets.packet import MANIFEST, SPLITS
from rlqual.pipelines.digests import file_pin
from rlqual.pipelines.inputs import model_files
from rlqual.pipelines.predicate import package_versions
from rlqual.recipe.paths import packet_folder
from rlqual.recipe.schema import Arm, Recipe
from rlqual.redaction import seal, without_secrets
from rlqual.rewards import neighbours

Fingerprint = dict[str, str]  # by what it covers: recipe, packet, weights, reward, source, packages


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
    return {
        "recipe": digest(to_json(recipe)),
        "packet": digest([_packet(arm) for arm in arms]),
        "weights": digest([_model(arm) for arm in arms]),
        "reward": digest([python_file(Path(arm.reward.rpartition(":")[0])) for arm in arms if ":" in arm.reward]),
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


def _packet(arm: Arm) -> str:
    folder = packet_folder(arm)
    return files_digest((folder / name for name in (MANIFEST, *SPLITS)), folder)


def _model(arm: Arm) -> object:
    adapter = Path(arm.model.lora.path) if arm.model.lora and arm.model.lora.path else None
    adapted = files_digest(filter(Path.is_file, adapter.glob("adapter_*")), adapter) if adapter else None
    if arm.model.name in TINY_MODELS:  # built from the source
        return adapted
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    folder = locate(arm.model.name, arm.model.revision)
    return [files_digest(weight_files(folder), folder), model_files(Arm(), folder), adapted]
