"""Finds what can be qualified: each recipe and check in a folder, and the shipped recipes."""

from pathlib import Path

from rlqual.errors import InputError
from rlqual.pipelines.standing.check_subject import CheckSubject
from rlqual.pipelines.standing.subjects import RecipeSubject, Subject
from rlqual.recipe.document import read_file
from rlqual.recipe.loading import shipped_recipes
from rlqual.recipe.schema import Arm
from rlqual.text import printable

_OUR_KEYS = {*Arm.__dataclass_fields__, "arms"}


def own_partitions(folder: Path) -> dict[str, Subject]:
    """By file name, suffix and all, so that none takes a shipped recipe's place."""
    files = (path for path in sorted(folder.iterdir()) if path.suffix.lower() in (".yaml", ".yml"))
    subjects = {_key(path): _subject(path) for path in files if not path.name.startswith(".") and path.is_file()}
    return {key: subject for key, subject in subjects.items() if subject}


def all_partitions(folder: Path) -> dict[str, Subject]:
    return {name: RecipeSubject(name) for name in shipped_recipes()} | own_partitions(folder)


def _subject(path: Path) -> Subject | None:
    """None for another program's file. One that cannot be read counts, so that its run says what is wrong."""
    try:
        content = read_file(path, path.name, ()).value
    except InputError:
        return RecipeSubject(str(path))
    if isinstance(content, list):
        return None
    keys = {key.lower() for key in content} - {"version"} if isinstance(content, dict) else set()
    if "command" in keys:
        return CheckSubject(path)
    return RecipeSubject(str(path)) if not keys or keys & _OUR_KEYS else None


def _key(path: Path) -> str:
    """Dagster reads `...` as a range, and refuses control characters."""
    return printable(path.name).replace("\n", "\\n").replace("\t", "\\t").replace("...", "…")
