"""Our own run folders as launches: one for each arm."""

import dataclasses
from pathlib import Path

from rlqual.errors import InputError
from rlqual.evidence import read_run
from rlqual.evidence.metrics import step_metrics
from rlqual.evidence.views import ArmEvidence
from rlqual.files import listing_digest, sha256_file
from rlqual.launchlogs import Launch, Log, Setting
from rlqual.launchlogs.launch import Config
from rlqual.launchlogs.plain_yaml import read_yaml


def read_run_folder(path: Path) -> Log:
    run = read_run(path)
    try:
        rows = (path / "run.json").read_text("utf-8", "replace").splitlines()
        sha256, size = _digest(path)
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
        _add_steps(launch, arm)
        launches.append(launch)
    return Log(str(path), sha256, size, launches, lines_of="run.json")


def _add_steps(launch: Launch, arm: ArmEvidence) -> None:
    steps = step_metrics(arm.continuous) or step_metrics(arm.split) | step_metrics(arm.resume, arm.split)
    for number, metrics in steps.items():
        launch.steps.add(number, 0, tuple(metrics), tuple(metrics.values()))


def _digest(folder: Path) -> tuple[str, int]:
    files = [folder / "run.json", *(path for path in (folder / "evidence").rglob("*") if path.is_file())]
    digests = {path.relative_to(folder).as_posix(): sha256_file(path) for path in files}
    return listing_digest(digests), sum(path.stat().st_size for path in files)
