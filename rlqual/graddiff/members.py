"""The arms on the command line, and which are compared with which."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from rlqual.errors import InputError
from rlqual.evidence import ArmEvidence, Declaration, Timeline, read_run
from rlqual.evidence.codec import to_json
from rlqual.evidence.declaration import chosen_settings
from rlqual.evidence.records import Inputs
from rlqual.gates.divergence.walk import start_of
from rlqual.gates.phrases import short, some
from rlqual.text import suggest

SEED = "training.seed"
_NO_EFFECT = ("require", "allow_unmeasured", "accept", "workers.address", "workers.wait_seconds")


@dataclass(frozen=True, eq=False)
class Member:
    """One arm of one run folder."""

    label: str
    folder: Path
    arm: ArmEvidence
    recipe: dict[str, Any] | None  # None for someone else's script

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline([self.arm.continuous])

    @cached_property
    def declared(self) -> Declaration:
        return self.arm.declared or Declaration(updates=1, split_after=1)

    @property
    def inputs(self) -> Inputs:
        return (start_of(self.timeline) or self.arm.plan).inputs

    @property
    def stack(self) -> object:
        """What decides the order of its sums, beside the rows themselves."""
        start = start_of(self.timeline)
        machine = start and (start.device, start.process.host)
        return self.declared.trainer, machine, self.settings().get("training.layout")

    @property
    def seed(self) -> object:
        return self.settings().get(SEED)

    def settings(self, declared: bool = False) -> dict[str, Any]:
        """By dotted key: the recipe's or the script's own, or those of the declaration, which any trainer has."""
        if declared or self.recipe is None:
            chosen = chosen_settings(self.declared, in_own_words=not declared)
            settings = dict(_flattened(to_json(chosen))) | {"workers.count": len(self.arm.continuous.workers)}
        else:
            settings = dict(_flattened(self.recipe))
            for key in ("packet", "reward"):  # a path says nothing of what lay there
                if digest := self.inputs.hashes.get(key):
                    settings[key] = f"{Path(str(settings.get(key))).name} ({short(digest)})"
        return {key: value for key, value in settings.items() if not key.startswith(_NO_EFFECT)}


Side = list[Member]  # arms that are equal but for the seed


@dataclass(frozen=True)
class Lineup:
    pairs: list[tuple[Member, Member]]
    contests: list[tuple[Side, Side]]
    notes: list[str] = field(default_factory=list)


def differing_settings(one: Member, other: Member) -> dict[str, tuple[Any, Any]]:
    languages = {
        (own.recipe is None, own.declared.trainer.split()[0], bool(own.declared.config)) for own in (one, other)
    }
    ours, theirs = (member.settings(declared=len(languages) > 1) for member in (one, other))
    return {key: (ours.get(key), theirs.get(key)) for key in ours | theirs if ours.get(key) != theirs.get(key)}


def line_up(folders: Sequence[Path], names: tuple[str, str] | None = None) -> Lineup:
    runs = [_read(folder, alone=len(folders) == 1) for folder in folders]
    everyone = [member for run in runs for member in run]
    if names:
        pools = runs if len(runs) == 2 else [everyone, everyone]
        one, other = map(_named, pools, names)
        if set(one) & set(other):
            raise InputError(f"--arms {' '.join(names)}: both name the same arm. Name two different ones.")
        return Lineup(_by_seed(one, other), [(one, other)])
    if len(everyone) < 2:
        raise InputError(f"{folders[0]}: it has one arm. Name a second run folder, or give the recipe two arms.")
    if len(runs) == 2:
        pairs = _arm_by_arm(*runs)
        partners = dict(pairs)
        contests = [(side, [partners[member] for member in side]) for side in _sides(list(partners))]
        # Folders that differ in the seed alone are repeats of one experiment, whose arms are the sides.
        if all(differing_settings(*pair).keys() <= {SEED} and pair[0].recipe for pair in pairs):
            first, *others = _sides(everyone)
            contests = [(first, other) for other in others]
        alone = [member.label for member in everyone if not any(member in pair for pair in pairs)]
        return Lineup(pairs, contests, [f"Not compared, for want of a partner: {some(alone, 8)}."] if alone else [])
    first, *others = _sides(everyone)
    if not others:
        return Lineup([(everyone[0], member) for member in everyone[1:]], [])
    return Lineup([pair for other in others for pair in _by_seed(first, other)], [(first, other) for other in others])


def _read(folder: Path, alone: bool) -> list[Member]:
    run = read_run(folder)
    recipes = (run.header.recipe or {}).get("arms")
    members = []
    for arm in run.arms:
        recipe = recipes.get(arm.name) if isinstance(recipes, dict) else None
        label = arm.name if alone else f"{folder}:{arm.name}"
        members.append(Member(label, folder, arm, recipe if isinstance(recipe, dict) else None))
    return members


def _named(pool: list[Member], pattern: str) -> list[Member]:
    found = [m for m in pool if any(fnmatchcase(name, pattern) for name in (m.arm.name, m.label, m.folder.name))]
    exact = [member for member in pool if member.arm.name == pattern]
    if not found:
        names = list(dict.fromkeys(member.arm.name for member in pool))
        raise InputError(f"--arms: no arm is named `{pattern}`; there are {some(names, 12)}.{suggest(pattern, names)}")
    return exact or found


def _arm_by_arm(ours: list[Member], theirs: list[Member]) -> list[tuple[Member, Member]]:
    if named := [(one, other) for one in ours for other in theirs if one.arm.name == other.arm.name]:
        return named
    if len(ours) == len(theirs):
        return list(zip(ours, theirs, strict=True))
    have = " and ".join(f"{run[0].folder} has {some(m.arm.name for m in run)}" for run in (ours, theirs))
    raise InputError(f"The runs share no arm's name: {have}. Choose one of each with --arms A B.")


def _sides(members: list[Member]) -> list[Side]:
    sides: list[Side] = []
    for member in members:
        alike = next((side for side in sides if differing_settings(side[0], member).keys() <= {SEED}), None)
        if alike is None:
            sides.append([member])
        else:
            alike.append(member)
    return sides


def _by_seed(one: Side, other: Side) -> list[tuple[Member, Member]]:
    partners = {repr(member.seed): member for member in reversed(other) if member.seed is not None}
    pairs = [(member, partners.pop(repr(member.seed))) for member in one if repr(member.seed) in partners]
    return pairs or list(zip(one, other, strict=False))


def _flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
