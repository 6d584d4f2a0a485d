"""A folder of dumps, whose files are told apart by what they hold."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlqual.adapters.dumps import archive, train_dump
from rlqual.adapters.dumps.archive import Unreadable
from rlqual.adapters.dumps.checkpoints import PARTS, CheckpointFolder
from rlqual.adapters.dumps.options import DumpOptions
from rlqual.adapters.dumps.rollout_dump import RolloutDump, read_rollout
from rlqual.adapters.dumps.verl import read_responses
from rlqual.errors import InputError

DEEPEST = 6  # folders
MOST_FILES = 100_000
_OTHER_FOLDERS = {"policy_loss_debug", "trajectory", "dashboard_columns", "events", "wandb", "node_modules"}
# State that the trainers save beside their checkpoints, some of it with objects that are never loaded.
_OTHER_FILES = re.compile(
    r"(common|rng|optimizer|scheduler|training_args|model_optim_rng|distrib_optim|(pytorch|adapter)_model.*|"
    r"rng_state.*|global_dataset_state_dict_.*|.*_world_size_\d+_rank_\d+)\.\w+|.*\.(distcp|safetensors)"
)
_EVALUATION = re.compile(r"(?i)(?<![a-z])(eval|evaluation|val|valid|validation)(?![a-z])")


@dataclass(frozen=True)
class NormPlace:
    """A gradient-norm dump is one bare number, so its path must say which step it belongs to."""

    rollout: int | None
    step: int
    critic: bool


@dataclass
class Found:
    root: Path
    rollouts: dict[int, RolloutDump] = field(default_factory=dict)
    train_files: dict[tuple[int, int], train_dump.TrainFile] = field(default_factory=dict)  # by rollout and rank
    norms: dict[NormPlace, float] = field(default_factory=dict)
    checkpoints: list[CheckpointFolder] = field(default_factory=list)
    texts_only: bool = False  # the rollouts are verl's
    evaluations: int = 0
    ignored: list[str] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    _sources: dict[tuple[str, object], Path] = field(default_factory=dict)

    @property
    def empty(self) -> bool:
        return not (self.rollouts or self.train_files or self.norms or self.checkpoints or self.damage)

    def add(self, table: dict[Any, Any], key: object, value: object, path: Path, what: str) -> None:
        if (earlier := self._sources.setdefault((what, key), path)) != path:
            raise InputError(
                f"it repeats {earlier}: both hold {what}. Name one run's folder, and give a restarted run's with "
                "--resumed; remove any stray copy."
            )
        table[key] = value


def find(root: Path, options: DumpOptions, apart: Path | None = None) -> Found:
    """`apart` is another run's folder, which may lie inside this one."""
    found, parts = Found(root), defaultdict(list)
    for path in _walk(found, apart):
        if path.is_dir():
            parts[path.parent if path.name in PARTS else path].append(path)
            continue
        try:
            _read(found, path, options)
        except Unreadable as problem:
            found.damage.append(f"{path}: {problem}")
        except OSError as error:
            found.damage.append(f"{path}: it cannot be read ({error.strerror}). Check its permissions or its link")
        except RecursionError:
            found.damage.append(f"{path}: its values are nested too deeply. Check what wrote the file")
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    found.checkpoints = [CheckpointFolder(path, own) for path, own in parts.items()]
    return found


def _walk(found: Found, apart: Path | None) -> Iterator[Path]:
    """Files, and the folders that are distributed checkpoints."""
    if not found.root.is_dir():
        yield found.root
        return

    def note(error: OSError) -> None:
        found.damage.append(f"{error.filename}: it cannot be listed ({error.strerror}). Check its permissions")

    visited, count = {apart.resolve()} if apart else set(), 0
    for name, folders, files in os.walk(found.root, onerror=note, followlinks=True):
        folder, count = Path(name), count + len(files) + 1
        if count > MOST_FILES:
            raise InputError(f"{found.root}: holds more than {MOST_FILES} files. Name the dump's own folder.")
        again, deep = folder.resolve() in visited, len(folder.relative_to(found.root).parts) >= DEEPEST
        visited.add(folder.resolve())
        folders[:] = [] if again else sorted(f for f in folders if f[0] != "." and f not in _OTHER_FOLDERS)
        if deep:
            found.ignored += [f"{(folder / inner).relative_to(found.root)}/ (too deep)" for inner in folders]
            folders.clear()
        if again:
            continue
        if ".metadata" in files or any(file.endswith(".distcp") for file in files):
            if not any("critic" in part for part in folder.relative_to(found.root).parts):
                yield folder
        else:
            yield from (folder / file for file in sorted(files) if file[0] != "." and not _OTHER_FILES.fullmatch(file))


def _read(found: Found, path: Path, options: DumpOptions) -> None:
    inner = path.relative_to(found.root) if path != found.root else Path(path.name)
    suffix = path.suffix.lower()
    if not path.is_file() and (path.exists() or suffix not in (".pt", ".jsonl")):  # a pipe would block
        return
    if path.name == "data.pt" and path.parent.name.startswith("global_step_"):  # verl's data loader
        return
    if suffix == ".jsonl":
        if _EVALUATION.search(inner.as_posix()):
            found.evaluations += 1
            return
        dumps = read_responses(path, options.samples_per_prompt)
        if not dumps:
            found.ignored.append(str(inner))
        for dump in (dump for dump in dumps if options.wants(dump.rollout)):
            found.add(found.rollouts, dump.rollout, dump, path, f"rollout {dump.rollout}")
            found.texts_only = True
    elif re.search(r"(?<![a-z])eval_\d", inner.as_posix()):
        found.evaluations += 1
    elif suffix == ".pt" or archive.is_torch_archive(path):
        _read_document(found, path, inner, archive.load(path), options)
    elif path.name.endswith(".straw.json"):
        found.ignored.append(str(inner))


def _read_document(found: Found, path: Path, inner: Path, document: Any, options: DumpOptions) -> None:
    if archive.is_number(document):
        norm = _place_of_norm(inner)
        if options.wants(norm.rollout):
            what = f"the gradient norm of rollout {norm.rollout}, step {norm.step}"
            found.add(found.norms, norm, archive.number(document, "the norm"), path, what)
        return
    if document is None or (isinstance(document, dict | list) and not document):
        raise Unreadable("it is empty: it holds no value. Check what wrote it, or move it away")
    if not (isinstance(document, dict) and "rollout_id" in document):
        found.ignored.append(str(inner))
        return
    rollout = archive.integer(document["rollout_id"], "rollout_id")
    if not options.wants(rollout):
        return
    if "rollout_data" in document or "format_version" in document:
        read = train_dump.read_version_1 if "rollout_data" in document else train_dump.read_version_2
        file = read(document)
        rank, whose = (file.rank, f" on rank {file.rank}") if file.version == 1 else (-1, "")
        found.add(found.train_files, (rollout, rank), file, path, f"the trained batch of rollout {rollout}{whose}")
    else:
        dump = read_rollout(rollout, {"samples": None} | document, options)
        found.add(found.rollouts, rollout, dump, path, f"rollout {rollout}")


def _place_of_norm(path: Path) -> NormPlace:
    """`{rollout_id}` comes before `{step_id}`, unless the words `rollout` and `step` say otherwise."""
    folder = path.parent.name if re.fullmatch(r"(?i)(rollout\D{0,4})?\d+", path.parent.name) else ""
    numbers = re.findall(r"\d+", path.stem)
    name = path.stem if len(numbers) > 1 else f"{folder}/{path.stem}"
    numbers = re.findall(r"\d+", name)[-2:]
    worded = [re.search(rf"(?i){word}(?:_id)?[-_=]?(\d+)", name) for word in ("rollout", "step")]
    if all(worded):
        numbers = [found[1] for found in worded if found]
    rollout, step = [*map(int, numbers), 0][:2] if numbers else (None, 0)
    return NormPlace(rollout, step or 0, "critic" in path.as_posix().lower())
