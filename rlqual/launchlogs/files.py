"""A file, recognised by its content: a console log, or a config that W&B, Hydra or a checkpoint saved."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from rlqual.errors import InputError
from rlqual.launchlogs import trl
from rlqual.launchlogs.launch import Config, Launch, Log, Origin, Setting, identify
from rlqual.launchlogs.plain_yaml import read_yaml
from rlqual.launchlogs.scanner import Scanner
from rlqual.launchlogs.stream import Stream, clean
from rlqual.redaction.sources import of_setting

_SMALL_FILE = 256 << 10  # of which a reader may know all but a secret
_LARGEST_YAML = 4 << 20
_LARGEST_JSON = 128 << 20
_FENCE = re.compile(r"^```\w*(?=\r?$)", re.MULTILINE)
_LOG_LIKE = re.compile(r"pid=\d|Traceback \(most recent|\d\d:\d\d:\d\d|\b(?:INFO|WARNING|ERROR)\b")

_WANDB_ENTRY = re.compile(r"^[^\s#]\S*:[ \r]*\n +(?:desc: .*\n +)?value:", re.MULTILINE)
_YAML_START = re.compile(r"(?:\s*+(?:#.*|---))*+\s*+(?:[\w.\-/]+:(?:\s|$)|\{\s*\")")
_WANDB_JSON = re.compile(r'\s*+\{\s*+"[^"]*+":\s*+\{\s*+(?:"desc":\s*+null,\s*+)?"value":')
_REFERENCE = re.compile(r"\$\{(?:([\w.]+)|oc\.select:([\w.]+)(?:,[^{}]*)?)\}")
_LONGEST_CHAIN = 10
_WRAPPED = re.compile(r"(.+?)\.value(\..*)?", re.DOTALL)


def read_log(path: Path) -> Log:
    """Every launch in the file, in file order. A log that shows no config still yields one, which says so."""
    if arguments := trl.read_training_args(path):
        return arguments
    stream = Stream(path)
    pieces = iter(stream)
    start = _take(pieces, _LARGEST_YAML)
    opening = clean(b"".join(start[:2]))
    if opening.startswith("```"):  # copied from a Markdown page
        start = [_FENCE.sub("", clean(piece)).encode() for piece in start]
        opening = clean(b"".join(start[:2]))
    notes: list[str] = []
    opening = opening[:4096]
    if trl.is_trainer_state(opening):
        launches = [trl.read_trainer_state(_whole(path, start, pieces, _LARGEST_JSON))]
    elif (_YAML_START.match(opening) and _WANDB_ENTRY.search(opening)) or _WANDB_JSON.match(opening):
        launches = [read_wandb_config(_whole(path, start, pieces, _LARGEST_YAML))]
    else:
        scanner = Scanner(str(path))
        for piece in chain(start, pieces):
            scanner.feed(piece)
        launches = scanner.ledger.finish(scanner.last_line)
        launches = launches or [_without_records(path, start, scanner.last_line, stream.notes)]
        notes = scanner.ledger.notes
    small = sum(map(len, start)) <= _SMALL_FILE
    secrets = set(of_setting("", "".join(map(clean, start)))) if small else set()
    return Log(str(path), stream.sha256, stream.size, launches, stream.notes + notes, secrets=secrets)


def _take(pieces: Iterator[bytes], limit: int) -> list[bytes]:
    """Pieces up to the first that goes over the limit."""
    taken = []
    while limit >= 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        limit -= len(piece)
    return taken


def _whole(path: Path, start: list[bytes], rest: Iterator[bytes], limit: int) -> str:
    pieces = start + _take(rest, limit)
    if sum(map(len, pieces)) > limit:
        raise InputError(f"{path}: is over {limit >> 20} MB, the limit for this kind of file. Give a smaller one.")
    return "".join(map(clean, pieces))


def _without_records(path: Path, pieces: list[bytes], last_line: int, notes: list[str]) -> Launch:
    start = "".join(map(clean, pieces))
    if sum(map(len, pieces)) <= _LARGEST_YAML and (saved := read_saved_config(start)):
        return saved
    if _LOG_LIKE.search(start):
        return Launch("unknown", 1, last_line)
    problem = "holds no config, launch command or training step" if start.strip() else "is empty"
    raise InputError(
        f"{path}: {'; '.join([problem, *notes])}. Give a console log of SkyRL, verl, slime, Miles, vime or NeMo-RL, "
        "a trainer_state.json, a W&B config.yaml or an rlqual run folder."
    )


def read_wandb_config(text: str) -> Launch:
    rows = text.split("\n")
    closed = _WANDB_JSON.match(text) and rows[-1].rstrip().endswith("}")
    cut_off = not closed and bool(rows.pop().strip())
    wrapped = read_yaml([(number, row.rstrip("\r")) for number, row in enumerate(rows, 1)] or [(1, "")])
    config = Config(damage=wrapped.damage)
    for key, setting in wrapped.settings.items():
        if (parts := _WRAPPED.fullmatch(key)) and parts[1] not in ("_wandb", "wandb_version"):
            config.put(parts[1] + (parts[2] or ""), setting.value, setting.line)
    if cut_off:
        config.damaged(f"line {len(rows) + 1} has no end, so it may be cut short and is left out")
    return _launch(identify(config.settings) or "wandb", "wandb", config, len(rows) + cut_off)


def read_saved_config(text: str) -> Launch | None:
    """None unless the text is the config of a framework that we know."""
    if not _YAML_START.match(text[:4096]):
        return None
    rows = text.removesuffix("\n").split("\n")
    config = read_yaml([(number, row.rstrip("\r")) for number, row in enumerate(rows, 1)])
    config.settings = {key: _resolved(setting, config.settings) for key, setting in config.settings.items()}
    framework = identify(config.settings)
    return _launch(framework, "file", config, len(rows)) if framework else None


def _resolved(setting: Setting, settings: dict[str, Setting]) -> Setting:
    """Hydra saves `${...}` as it was written. A reference to another value is followed; anything else is unknown."""
    found = setting
    for _ in range(_LONGEST_CHAIN):
        if "${" not in str(found.value):
            return found
        reference = _REFERENCE.fullmatch(str(found.value))
        if not reference or (key := reference[1] or reference[2]) not in settings:
            break
        found = settings[key]
    return Setting(setting.value, setting.line, Origin.UNKNOWN)


def _launch(framework: str, source: str, config: Config, last_line: int) -> Launch:
    return Launch(framework, 1, last_line, source=source, config=config.settings, damage=config.damage)
