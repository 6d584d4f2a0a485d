"""From a recipe's name or file, its arms and the `--set` overrides, to a resolved Recipe."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

from rlqual.errors import InputError
from rlqual.evidence.reader import ARM_NAME
from rlqual.packets import locate_packet
from rlqual.recipe.document import MAX_DEPTH, Entry, read_file, read_value
from rlqual.recipe.schema import Arm, Recipe
from rlqual.recipe.validation import problems, tidy, validate
from rlqual.redaction import redact
from rlqual.rewards import resolve_reward
from rlqual.rewards.shaping import Refusal, parse_shaping
from rlqual.text import suggest

VERSION = 1
SHIPPED = Path(__file__).with_name("shipped")

MAX_ARMS = 64

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def load_recipe(name_or_path: str, overrides: Sequence[str] = ()) -> Recipe:
    """A shipped name wins over a file of that name; `./smoke` is the file."""
    shipped = name_or_path in shipped_recipes()
    path = SHIPPED / f"{name_or_path}.yaml" if shipped else _user_file(name_or_path)
    label = f"the shipped recipe {name_or_path}" if shipped else name_or_path
    base = Path.cwd() if shipped else path.absolute().parent
    root = _without_version(read_file(path, label, (base,), shipped))
    arms = {}
    for name, tree in arm_trees(root, overrides, (Path.cwd(), base)).items():
        arm = resolve_paths(_checked(validate(tree), tree, name), tree)
        arms[name or arm.objective.name] = arm
    if len({arm.workers.address for arm in arms.values()}) > 1:
        raise InputError(f"{label}: `workers.address` differs between arms. One run uses one cluster; make two runs.")
    return Recipe(path.stem, arms)


def _user_file(name: str) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path's raises for an unknown user
    if os.path.isdir(path):  # noqa: PTH112 - Path's raises for a name that is too long
        raise InputError(f"{name}: this is a folder. Name a recipe file, or one of {', '.join(shipped_recipes())}.")
    if not os.path.exists(path):  # noqa: PTH110
        nearby = [*shipped_recipes(), *(file.name for file in Path().glob("*.y*ml"))]
        raise InputError(
            f"{name}: no such file, and no shipped recipe ({', '.join(shipped_recipes())}).{suggest(name, nearby)}"
        )
    return path


def _without_version(root: Entry) -> Entry:
    if root.value is None:
        raise InputError(f"{root.where}: the file is empty. Write `{{}}` to take every default.")
    if not isinstance(root.value, dict):
        raise InputError(f"{root.where}: a recipe is a mapping, with lines such as `packet: sums`.")
    version = root.value.get("version")
    if version is not None and str(version.value).strip() not in (f"{VERSION}", f"{VERSION}.0"):
        raise InputError(f"{version.where}: this release reads `version: {VERSION}`. For a later one, upgrade rlqual.")
    return replace(root, value={key: entry for key, entry in root.value.items() if key != "version"})


def _checked(arm: Arm, tree: Entry, name: str | None) -> Arm:
    model, training = arm.model, arm.training
    if tree.get("training", "split_after") is None:
        training = replace(training, split_after=min(training.split_after, training.updates - 1))
    arm = replace(
        arm,
        model=replace(model, sha256=model.sha256 and model.sha256.lower()),
        training=replace(training, source_sha256=training.source_sha256 and training.source_sha256.lower()),
        require=tuple(dict.fromkeys(gate.lower() for gate in arm.require)),
        allow_unmeasured=tuple(dict.fromkeys(gate.lower() for gate in arm.allow_unmeasured)),
        accept={gate.lower(): redact(reason) for gate, reason in arm.accept.items()},
    )
    in_arm = f" (arm {name})" if name else ""
    if broken_rule := next(problems(arm), None):
        key, problem = broken_rule
        raise InputError(f"{tree.nearest(*key.split('.')).where}{in_arm}: `{key}` {problem}")
    try:
        return replace(arm, shaping=parse_shaping(arm.shaping).to_dict())
    except Refusal as error:
        raise InputError(f"{tree.nearest(*error.field.split('.')).where}{in_arm}: {error}") from None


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


def resolve_paths(arm: Arm, tree: Entry) -> Arm:
    """Makes them absolute, and refuses those that lead nowhere."""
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
