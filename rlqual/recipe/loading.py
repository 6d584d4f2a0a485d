"""From a recipe's name or file, and `--set` overrides, to a resolved Recipe."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlqual.errors import InputError
from rlqual.recipe.document import Entry, read_file
from rlqual.recipe.overrides import arm_trees
from rlqual.recipe.paths import resolve_paths
from rlqual.recipe.schema import Arm, Recipe
from rlqual.recipe.validation import problems, validate
from rlqual.redaction import redact
from rlqual.rewards.settings import Refusal
from rlqual.rewards.shaping import parse_shaping
from rlqual.text import suggest

VERSION = 1
SHIPPED = Path(__file__).with_name("shipped")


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
