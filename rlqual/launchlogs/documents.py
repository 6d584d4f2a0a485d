"""Configs saved as files: W&B's `config.yaml` or its JSON, and the YAML that Hydra and NeMo-RL's checkpoints hold."""

import re

from rlqual.launchlogs.frameworks import identify
from rlqual.launchlogs.model import Config, Launch, Origin, Setting
from rlqual.launchlogs.plain_yaml import read_yaml

_WANDB_ENTRY = re.compile(r"^[^\s#]\S*:[ \r]*\n +(?:desc: .*\n +)?value:", re.MULTILINE)
_YAML_START = re.compile(r"(?:\s*+(?:#.*|---))*+\s*+(?:[\w.\-/]+:(?:\s|$)|\{\s*\")")
_WANDB_JSON = re.compile(r'\s*+\{\s*+"[^"]*+":\s*+\{\s*+(?:"desc":\s*+null,\s*+)?"value":')
_REFERENCE = re.compile(r"\$\{(?:([\w.]+)|oc\.select:([\w.]+)(?:,[^{}]*)?)\}")
_LONGEST_CHAIN = 10
_WRAPPED = re.compile(r"(.+?)\.value(\..*)?", re.DOTALL)


def is_wandb_config(start: str) -> bool:
    opening = start[:4096]
    return bool((_YAML_START.match(opening) and _WANDB_ENTRY.search(opening)) or _WANDB_JSON.match(opening))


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
