"""Turns the journal of what a job touched into the pins that its receipt holds."""
# A job's words need be no valid paths, and its links must not be followed.
# ruff: noqa: PTH100, PTH112, PTH113, PTH118, PTH120

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rlqual.evidence.layout import RunFolder
from rlqual.guard.commands import OUTPUT_NAME, names_input, variables_in
from rlqual.guard.journal import Entries, Journal, stamp
from rlqual.guard.places import HUB_FILE, is_cache, is_installed
from rlqual.pipelines import dependencies
from rlqual.pipelines.digests import file_pin, variable_pin
from rlqual.rewards.neighbours import imported_neighbours

PINS_VERSION = 2
ABSENT, EDITED = "absent", "edited"
IN_HUB = "hub:"  # before a path in the hub's cache, wherever that lies

_MODEL = ["*config.json", "*token*.json", "vocab.*", "merges.txt", "*.jinja", "*template*.json", "*.model"]
_MODEL += ["*.tiktoken", "*.index.json", "*.safetensors", "*model*.bin"]
_DATA = re.compile(r"\.(jsonl?|[ct]sv|parquet|arrow|feather|safetensors|bin|pth?|np[yz]|h5|gguf|gz|zst)")
_SETTINGS = (".sh", ".yaml", ".yml", ".toml", ".env")
_SETTINGS_BYTES = 2**16
_SETTING = re.compile(r"""\b([\w.-]+)["']? ?[:=] *["']?([^\s"',#}]+)""")
_FOLDER_KEY = re.compile(r"(?i)dir|path|folder|root|data|model|/")  # `split: test` names no folder
_MOST_FILES = 20_000  # in a folder that is only named
# These say where and as whom a job runs, and not what it computes.
_ORDINARY = re.compile(
    r"(RLQUAL|XDG|LC)_\w+|HOME|USER|(OLD)?PWD|(PYTHON|LD_LIBRARY_)?PATH|TMPDIR|(LOCAL_)?RANK|TERM|LANG"
)
_OF_THE_LAUNCH = re.compile(
    r"(SLURM|PBS|LSB|TORCHELASTIC|WANDB|MLFLOW|MASTER|SSH)_(?!ARRAY_TASK_ID)\w+|HOSTNAME|COLUMNS|LINES|"
    r"(JOB|RUN)_ID|NODE_RANK|CUDA_VISIBLE_DEVICES"
)


@dataclass(frozen=True)
class Pins:
    """Paths below `home` are relative, so that a checkout may move. Version 1 had the first two fields alone."""

    script: str | None
    sha256: dict[str, str]  # by file: see `file_pin`; else ABSENT or EDITED
    pins_version: int = 1
    home: str = ""
    folders: dict[str, list[str]] = field(default_factory=dict)  # patterns that no other file may match
    variables: dict[str, str | None] = field(default_factory=dict)
    hub: dict[str, str] = field(default_factory=dict)  # commits, by `repository@branch`
    python: str = ""  # empty: rlqual's own
    path: list[str] = field(default_factory=list)  # what the job adds to that Python's import path
    packages: dict[str, str] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)  # the pin of the file that `import` finds
    outputs: list[str] = field(default_factory=list)  # the options whose values may change
    command: str = ""  # a seal, if it holds a secret
    unseen: list[str] = field(default_factory=list)


def pins_record(folder: RunFolder, arm: str) -> Path:
    return folder.plan(arm).with_name("pins.json")


def journal_of(folder: RunFolder, arm: str) -> Journal:
    """One for all of an arm's phases."""
    return Journal.beside(folder.checkpoints(arm).absolute())


def read_journal(journal: Journal) -> Entries:
    seen: Entries = defaultdict(dict)
    for kind, name, first in journal.entries():
        if kind == "wrote" and name not in seen[kind] and seen["read"].get(name) and not is_cache(name):
            seen["unseen"][f"{name}, which the job reads and then changes"] = ""
        seen[kind].setdefault(name, first)
    return seen


def collect(seen: Entries, run: Path, home: Path, command: Sequence[str] = ()) -> Pins:
    """Variables get the values that the launch had, since `verify` cannot see what a launcher makes of them."""
    unseen = list(seen["unseen"])
    ours = (f"{run.absolute()}/", f"{run.resolve()}/")
    folders = {name: each for name, each in _folders(seen, home, unseen).items() if not f"{name}/".startswith(ours)}
    files = {str(file): stamp(str(file)) for folder, patterns in folders.items() for file in matching(folder, patterns)}
    files |= {name: first for name, first in seen["named"].items() if os.path.isfile(name) and not is_installed(name)}
    files |= seen["read"]
    files = {name: first for name, first in files.items() if not name.startswith(ours) and _is_input(name, first, seen)}
    python, default, packages = _python(seen, command, home, unseen)
    added = [folder for folder in seen["path"] if folder not in default and not f"{folder}/".startswith(ours)]
    files = {str(file): stamp(str(file)) for file in _unreached_imports(files, [*added, *default])} | files
    path = [*added, *default] if packages else []
    origins = dependencies.origins(path, seen["module"])
    return Pins(
        next((_portable(name, home) for name in seen["script"]), None),
        {_portable(name, home): pin for name, first in sorted(files.items()) if (pin := _pin(name, first, unseen))},
        PINS_VERSION,
        str(home),
        {_portable(name, home): each for name, each in sorted(folders.items()) if _is_fixed(name, each, seen)},
        _variables(seen, list(files), command, unseen),
        _commits(seen, unseen),
        python,
        [_portable(folder, home) for folder in added],
        packages | dependencies.versions(path, seen["module"]),
        {name: file_pin(file) for name, file in sorted(origins.items()) if name[0] != "_"},
        unseen=sorted(set(unseen)),
    )


def matching(folder: str | Path, patterns: Sequence[str]) -> list[Path]:
    found = {file for pattern in patterns for file in Path(folder).glob(pattern) if file.is_file()}
    return sorted(file for file in found if not file.name.startswith((".", "cache-")))


def _folders(seen: Entries, home: Path, unseen: list[str]) -> dict[str, list[str]]:
    """Native code reads these, or the job takes whatever files it finds there."""
    folders = dict.fromkeys(seen["model"], _MODEL)
    for named in [*seen["named"], *_configured(seen)]:
        if home.is_relative_to(named) or named in folders or named in seen["output"] or is_installed(f"{named}/"):
            continue
        count = 0
        for folder, inner, names in os.walk(named):
            inner[:] = [name for name in inner if name[0] != "." and os.path.join(folder, name) not in seen["output"]]
            inner[:] = [name for name in inner if not Path(folder, name, "run.json").exists()]
            inner[:] = [name for name in inner if not name.startswith(("models--", "datasets--"))]
            if (count := count + len(names)) > _MOST_FILES:
                unseen.append(f"files in {named} past the first {_MOST_FILES:,}, unless the job read them")
                break
            if suffixes := sorted({Path(name).suffix for name in names if _DATA.fullmatch(Path(name).suffix)}):
                folders.setdefault(folder, [f"*{suffix}" for suffix in suffixes])
    for file in map(Path, seen["read"]):
        listed = str(file.parent) in seen["listed"] and file.parent != home and file.suffix not in ("", ".py")
        if listed and f"*{file.suffix}" not in (patterns := folders.get(str(file.parent), [])):
            folders[str(file.parent)] = [*patterns, f"*{file.suffix}"]
    return folders


def _configured(seen: Entries) -> Iterator[str]:
    """The folders that a configuration file names, as it may be another program that reads them."""
    for file in map(Path, {**seen["named"], **seen["read"]}):
        with suppress(OSError):
            is_small = file.suffix in (*_SETTINGS, ".json") and file.stat().st_size < _SETTINGS_BYTES
            if is_small and str(file.parent) not in seen["model"] and not is_cache(str(file)):
                for key, value in _SETTING.findall(file.read_text(errors="replace")):
                    if os.path.isdir(value) and _FOLDER_KEY.search(f"{key} {value}") and names_input(key):
                        yield os.path.abspath(value)


def _is_fixed(folder: str, patterns: list[str], seen: Entries) -> bool:
    """Whether a new file there is a change, and not the job's output or a download."""
    own = (Path(name) for name in seen["wrote"] if os.path.dirname(name) == folder and not is_cache(name))
    return not HUB_FILE.match(folder) and not any(file.match(pattern) for file in own for pattern in patterns)


def _is_input(name: str, first: str, seen: Entries) -> bool:
    if cached := HUB_FILE.match(name):
        return cached["part"] == "snapshots"
    above = [str(folder) for folder in Path(name).parents]
    if any(each in seen["wrote"] for each in (name, *above)) or (name in seen["output"] and name not in seen["read"]):
        return False
    return bool(first) or above[0] not in seen["output"]  # such as a checkpoint that is not there yet


def _pin(name: str, first: str, unseen: list[str]) -> str | None:
    if stamp(name) != first:
        return EDITED
    try:
        return file_pin(Path(name)) if first else ABSENT
    except OSError:
        unseen.append(f"{name}, which could not be read")
        return None


def _unreached_imports(files: dict[str, str], path: list[str]) -> Iterator[Path]:
    """An import inside a function that the short run never called."""
    roots = [Path(folder) for folder in path if not is_installed(f"{folder}/")]
    sources = [Path(name) for name in files if name.endswith(".py")]
    for source in sources if len(sources) <= 100 else ():  # else a whole framework is checked out
        for root in roots:
            with suppress(OSError, ValueError):
                imported = imported_neighbours(source.read_bytes(), source, root)
                yield from (file for file in imported if not is_installed(str(file)))


def _python(
    seen: Entries, command: Sequence[str], home: Path, unseen: list[str]
) -> tuple[str, list[str], dict[str, str]]:
    """How to find the job's Python again, its own import path, and its version."""
    python = next(iter(seen["python"]), None)
    if python is None or (answer := dependencies.ask_python(python)) is None:
        unseen.append("package versions")
        return "", [], {}
    folder, name = os.path.split(python)
    by_path = shutil.which(name) == python and not any(os.path.dirname(os.path.abspath(w)) == folder for w in command)
    again = name if by_path else os.path.join(".", _portable(python, home))
    return again if command else "", [os.path.abspath(entry) for entry in answer[1]], {"python": answer[0]}


def _variables(seen: Entries, files: list[str], command: Sequence[str], unseen: list[str]) -> dict[str, str | None]:
    names = set(seen["variable"])
    for file in files:
        if file.endswith(_SETTINGS):
            with suppress(OSError):
                names.update(variables_in(text := Path(file).read_text(errors="replace")))
                if file.endswith(".env"):  # which a variable that is set already overrides
                    names.update(re.findall(r"(?m)^(?:export +)?(\w+) *=", text))
    names -= {word.partition("=")[0] for word in command if "=" in word}  # as after `env`
    names = {name for name in names if not _ORDINARY.fullmatch(name) and not OUTPUT_NAME.fullmatch(name)}
    unseen += [f"${name}, which differs from launch to launch" for name in names if _OF_THE_LAUNCH.fullmatch(name)]
    return {name: variable_pin(name) for name in sorted(names) if not _OF_THE_LAUNCH.fullmatch(name)}


def _commits(seen: Entries, unseen: list[str]) -> dict[str, str]:
    """A job that names a commit looks up no branch, and needs no pin."""
    commits = {}
    for found in filter(None, map(HUB_FILE.match, [*seen["read"], *seen["wrote"]])):
        cache, repo, part, branch = found.groups()
        if part == "refs" and (commit := dependencies.cached_commit(Path(cache), repo, branch)):
            commits[f"{repo}@{branch}"] = commit
    addresses = (re.match(r"hf://datasets/([^@]+)@(\w+)", address) for address in seen["hub"])
    for name, commit in {found.group(1, 2) for found in addresses if found}:  # `datasets` asks the hub itself
        if dependencies.published_commit(repo := f"datasets--{name.replace('/', '--')}", "main") == commit:
            commits[f"{repo}@main"] = commit
        else:
            unseen.append(f"the revision of the data set {name}")
    return dict(sorted(commits.items()))


def _portable(name: str, home: Path) -> str:
    if HUB_FILE.match(name) and Path(name).is_relative_to(dependencies.hub_cache()):
        return f"{IN_HUB}{Path(name).relative_to(dependencies.hub_cache())}"
    return str(Path(name).relative_to(home)) if Path(name).is_relative_to(home) else name
