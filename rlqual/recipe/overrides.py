"""Lays arms and `--set` over a recipe's own keys."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

from rlqual.errors import InputError
from rlqual.evidence.reader import ARM_NAME
from rlqual.recipe.document import MAX_DEPTH, Entry, read_value
from rlqual.recipe.validation import tidy
from rlqual.text import suggest

MAX_ARMS = 64


def arm_trees(root: Entry, overrides: Sequence[str], bases: tuple[Path, ...]) -> dict[str | None, Entry]:
    """Each arm's keys, by name; None names the only arm of a recipe that lists none.

    Later layers win: the recipe, the arm, `--set KEY`, `--set arms.NAME.KEY`.
    """
    shared = tidy(replace(root, value={key: item for key, item in root.value.items() if key != "arms"}))
    arms = _arms(root.value.get("arms"))
    for_all: list[Entry] = []
    for_one: dict[str, list[Entry]] = {}
    for override in overrides:
        key, entry = _parse(override, bases)
        if key == "arms":
            arms, for_one = _arms(entry), {}
        elif not key.startswith("arms."):
            for_all.append(_nested(key, entry))
        else:
            name, inner = _split_arm(key.removeprefix("arms."), list(arms), entry)
            if not inner and entry.value is None and name in arms:
                del arms[name]
                for_one.pop(name, None)
            else:
                arms.setdefault(name, replace(entry, value={}))
                for_one.setdefault(name, []).append(_nested(inner, entry) if inner else _arm(name, entry))
    _check_names(arms)
    layers: dict[str | None, list[Entry]] = {
        name: [arm, *for_all, *for_one.get(name, [])] for name, arm in arms.items()
    }
    return {name: reduce(Entry.merged, stack, shared) for name, stack in (layers or {None: for_all}).items()}


def _parse(override: str, bases: tuple[Path, ...]) -> tuple[str, Entry]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not all(key.split(".")) or key.count(".") >= MAX_DEPTH:
        raise InputError(f"--set {key[:80]}: expected a dotted key and a value, such as `--set optimizer.lr=1e-5`.")
    return key, read_value(text, f"--set {key}", bases)


def _nested(key: str, entry: Entry) -> Entry:
    for part in reversed(key.split(".")):
        entry = replace(entry, value={part: entry})
    return tidy(entry)


def _split_arm(key: str, names: list[str], entry: Entry) -> tuple[str, str]:
    """An arm's name may hold dots itself."""
    for name in sorted(names, key=len, reverse=True):
        if key == name or key.startswith(f"{name}."):
            return name, key[len(name) + 1 :]
    name, _, inner = key.partition(".")
    if inner or entry.value is None:
        hint = suggest(name, names) or f" Add it first: `--set 'arms.{name}={{}}'`."
        raise InputError(f"{entry.where}: the recipe has no arm `{name}`.{hint}")
    return name, ""


def _arms(entry: Entry | None) -> dict[str, Entry]:
    if entry is None or entry.value is None:
        return {}
    if not isinstance(entry.value, dict):
        raise InputError(f"{entry.where}: `arms` must map names to overrides, such as `arms: {{grpo: {{}}}}`.")
    return {name: _arm(name, arm) for name, arm in entry.value.items()}


def _arm(name: str, entry: Entry) -> Entry:
    if entry.value is not None and not isinstance(entry.value, dict):
        raise InputError(f"{entry.where}: the arm `{name}` must be a mapping of overrides; `{{}}` has none.")
    for key in ("arms", "version"):
        if misplaced := entry.get(key):
            raise InputError(f"{misplaced.where}: `{key}` belongs at the top of the recipe, not in the arm `{name}`.")
    return tidy(entry)


def _check_names(arms: dict[str, Entry]) -> None:
    seen: dict[str, str] = {}
    for name, entry in arms.items():
        if not ARM_NAME.fullmatch(name):
            raise InputError(
                f"{entry.where}: `{name[:80]}` cannot name an arm, as it names a folder too. "
                "Use up to 64 letters, digits, `_`, `.` and `-`, beginning with a letter or digit."
            )
        if seen.setdefault(name.lower(), name) != name:
            raise InputError(
                f"{entry.where}: the arms `{seen[name.lower()]}` and `{name}` differ only in letter case. Rename one."
            )
        if len(seen) > MAX_ARMS:
            raise InputError(f"{entry.where}: a recipe may have {MAX_ARMS} arms at most. Split it in two.")
