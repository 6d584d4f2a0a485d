"""Paths that may be folders: our own runs, checkpoints, and W&B's and Hydra's output."""

from pathlib import Path

from rlqual.errors import InputError
from rlqual.files import listing_digest
from rlqual.launchlogs import Log, read_log

_SAVED_FILES = ("training_args.bin", "trainer_state.json", "config.yaml", "files/config.yaml", ".hydra/config.yaml")


def read_path(path: Path) -> Log:
    try:
        folder = path.is_dir()
        own = folder and (path / "run.json").is_file()
        saved = [name for name in _SAVED_FILES if folder and (path / name).is_file()]
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if own or (path.name == "run.json" and not folder):
        from rlqual.compare.run_folder import read_run_folder

        return read_run_folder(path if own else path.parent)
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
