"""The paths and variables that a command line or a shell script names."""
# A job's words need be no valid paths, and its links must not be followed.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH113, PTH114, PTH118, PTH119, PTH207

import glob
import itertools
import os
import re
from collections.abc import Iterator, Sequence

from rlqual.guard.journal import Kind

OUTPUT_NAME = re.compile(
    r"(?i)(.*\W)?(out|output|(out|output|save|log|logs|logging|results?)[-_]?(dir|directory|folder|root|path|file)"
    r"|(checkpoints?|ckpt)[-_]?(dir|root)|(run|exp|experiment)[-_]?name)"
)
_SCRATCH_NAME = re.compile(
    r"(?i)cache|(?<![a-z])(te?mp|wandb|tensorboard|tb|mlflow)[-_]?(dir|$)|^(?-i:\w+_HOME|(PYTHON|LD_\w+)?PATH)$"
)
_VARIABLE = re.compile(r"\$\{?(?:(?:oc\.)?env:)?([A-Za-z]\w*)")
_ASSIGNMENT = re.compile(r"""(?m)^\s*(?:export\s+)?(\w+)=["']?(?:\$\{\w+:?-([^}]*)\}|([^\s"';]+))""")
_PROGRAM = re.compile(r"(?:^|(?<=[\s;&|(/]))(rm|mv|cp|tee|source|\.|cat|sh|bash) +([^;&|<>)\n]+)")
_REDIRECTION = re.compile(r"(?<![-=])>\|? *([^\s;&|<>]+)")


def values(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word as an option's name, if it has one, and a value."""
    for previous, word in itertools.pairwise(["", *command]):
        option, equals, value = word.partition("=")
        if equals and " " not in option:
            yield option, value
        else:
            yield previous if previous.startswith("-") and "=" not in previous and word[:1] != "-" else "", word


def names_input(option: str) -> bool:
    """Else it is an output or a cache, of which only what the job really reads counts."""
    return not (OUTPUT_NAME.fullmatch(option) or _SCRATCH_NAME.search(option))


def named_paths(command: Sequence[str]) -> Iterator[tuple[Kind, str]]:
    for option, value in values(command):
        if os.path.exists(value):
            yield "named" if names_input(option) else "output", os.path.abspath(value)


def variables_in(text: str) -> list[str]:
    """As a shell or OmegaConf would expand them."""
    return _VARIABLE.findall(text)


def expanded(script: str) -> str:
    """Without comments or quotes, and with the variables filled in that are plain to see."""
    script = re.sub(r"(?m)(^|\s)#.*|\\\n", " ", script)
    known: dict[str, str] = {}

    def fill(text: str) -> str:
        return re.sub(r"\$\{?(\w+)\}?", lambda found: known.get(found[1]) or os.getenv(found[1], found[0]), text)

    for name, default, value in _ASSIGNMENT.findall(script):
        known[name] = fill(value or os.getenv(name) or default)
    return re.sub("[\"']", "", fill(script))


def shell_sources(script: str) -> Iterator[str]:
    """The files that it runs, prints or copies."""
    for program, words in _PROGRAM.findall(expanded(script)):
        if program not in ("rm", "mv", "tee"):
            yield from filter(os.path.isfile, _paths(words)[: -1 if program == "cp" else 1])


def shell_targets(script: str) -> Iterator[tuple[str, bool]]:
    """What it may delete or overwrite, and whether it does so in place."""
    script = expanded(script)
    for program, words in [*_PROGRAM.findall(script), *(("tee", word) for word in _REDIRECTION.findall(script))]:
        yield from targets(program, _paths(words))


def targets(program: str, paths: list[str]) -> Iterator[tuple[str, bool]]:
    if program in ("cp", "mv"):
        for source, target in pairs(paths):
            if program == "mv":
                yield from ((source, False), (target, False))
            elif os.path.isdir(source):
                yield from ((copy, True) for copy in _copies(source, target))
            else:
                yield target, True
    elif program in ("rm", "tee"):
        yield from ((path, program == "tee") for path in paths)
    elif program == "ln" and len(paths) > 1 and (os.path.islink(paths[-1]) or not os.path.isdir(paths[-1])):
        yield paths[-1], False


def rewritten(program: str, words: list[str]) -> Iterator[str]:
    """The files that `sed -i` or `rsync` may replace or delete, and no more: putting back undoes any edit."""
    paths = [word for word in words if word and word[0] != "-"]
    if program == "sed" and any(re.match(r"-[nrEsuz]*i|--in-place", word) for word in words):
        yield from filter(os.path.isfile, paths)
    if program != "rsync":
        return
    for source, target in pairs(paths):
        if os.path.isdir(source) and not any(word.startswith("--del") for word in words):
            yield from _copies(source, target)
        elif os.path.exists(source) or ":" in source:
            yield from _files(target)
        if "--remove-source-files" in words:
            yield from _files(source)


def _copies(folder: str, target: str) -> list[str]:
    return [f"{target}/{os.path.relpath(file, folder)}" for file in _files(folder)]


def _files(top: str) -> list[str]:
    inside = [os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names]
    return [top] if os.path.isfile(top) else inside


def pairs(paths: list[str]) -> Iterator[tuple[str, str]]:
    """Each source of `cp` or `mv`, and where it lands."""
    for source in paths[:-1]:
        yield source, f"{paths[-1]}/{os.path.basename(source)}" if os.path.isdir(paths[-1]) else paths[-1]


def _paths(words: str) -> list[str]:
    plain = (os.path.expanduser(word) for word in words.split() if word[0] != "-" and "$" not in word)
    return [os.path.abspath(path) for word in plain for path in glob.glob(word) or [word]]
