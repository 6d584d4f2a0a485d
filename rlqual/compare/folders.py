"""Paths that may be folders: our own runs, checkpoints, and W&B's and Hydra's output."""

import dataclasses
from pathlib import Path

from rlqual.errors import InputError
from rlqual.files import listing_digest, sha256_file
from rlqual.launchlogs import Launch, Log, Setting, read_log
from rlqual.launchlogs.launch import Config
from rlqual.launchlogs.plain_yaml import read_yaml

_SAVED_FILES = ("training_args.bin", "trainer_state.json", "config.yaml", "files/config.yaml", ".hydra/config.yaml")


def read_path(path: Path) -> Log:
    try:
        folder = path.is_dir()
        own = folder and (path / "run.json").is_file()
        saved = [name for name in _SAVED_FILES if folder and (path / name).is_file()]
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if own or (path.name == "run.json" and not folder):
        return _run_folder(path if own else path.parent)
    if folder and not saved:
        raise InputError(
            f"{path}: is a folder with no run.json, trainer_state.json or config.yaml. Name the log files in it."
        )
    if saved[:2] == ["training_args.bin", "trainer_state.json"]:
        return _trl_checkpoint(path, {name: read_log(path / name) for name in saved[:2]})
    return read_log(path / saved[0] if saved else path)


def _trl_checkpoint(path: Path, logs: dict[str, Log]) -> Log:
    """The config from one file, and the steps from the other."""
    arguments, launch = (log.launches[0] for log in logs.values())
    launch.config, launch.source = arguments.config, arguments.source
    sha256 = listing_digest({name: log.sha256 for name, log in logs.items()})
    return Log(str(path), sha256, sum(log.size for log in logs.values()), [launch], lines_of="trainer_state.json")


def _run_folder(path: Path) -> Log:
    """A launch for each arm."""
    from rlqual.evidence import read_run  # slow to load, and no log needs it
    from rlqual.evidence.metrics import step_metrics

    run = read_run(path)
    try:
        rows = (path / "run.json").read_text("utf-8", "replace").splitlines()
        files = [path / "run.json", *filter(Path.is_file, (path / "evidence").rglob("*"))]
        sha256 = listing_digest({file.relative_to(path).as_posix(): sha256_file(file) for file in files})
        size = sum(file.stat().st_size for file in files)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror}). Check its permissions.") from None
    places = read_yaml(list(enumerate(rows, 1))).settings  # JSON is YAML, whose reader knows the lines
    arms = (run.header.recipe or {}).get("arms")
    launches = []
    for arm in run.arms:
        launch = Launch("rlqual", 1, len(rows), name=arm.name, notes=arm.damage[:5])
        config = Config()
        if isinstance(arms, dict) and isinstance(recipe := arms.get(arm.name), dict):
            launch.source = "recipe"
            for key, value in recipe.items():
                config.put(key, value, 0)
        elif arm.declared:
            launch.source = "declaration"
            config.put("declared", dataclasses.asdict(arm.declared), 0)
        for key, setting in config.settings.items():
            place = places.get(f"recipe.arms.{arm.name}.{key}")
            launch.config[key] = Setting(setting.value, place.line if place else 0)
        steps = step_metrics(arm.continuous) or step_metrics(arm.split) | step_metrics(arm.resume, arm.split)
        for number, metrics in steps.items():
            launch.steps.add(number, 0, tuple(metrics), tuple(metrics.values()))
        launches.append(launch)
    return Log(str(path), sha256, size, launches, lines_of="run.json")
