"""Keeps a trainer away from the user's output folder, trackers and the hub, and its secrets off the disk."""

import copyreg
import functools
import pickle
from enum import Enum
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from transformers.integrations.integration_utils import get_reporting_integration_callbacks
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import get_last_checkpoint

from rlqual.adapters.causes import UNOBSERVED
from rlqual.capture.session import Session, give_up
from rlqual.errors import theirs
from rlqual.guard import tracer
from rlqual.redaction.redactor import Redactor
from rlqual.redaction.sources import of_setting

_own_output: dict[int, str] = {}  # the real job's folder, by the id of its configuration


def contain_trainer(trainer: Any, own_checkpoint: Any) -> None:
    """As it is about to train."""
    known = {("trl.trainer.grpo_trainer", "GRPOTrainer"), ("trl.trainer.rloo_trainer", "RLOOTrainer")}
    if not known & {(kind.__module__, kind.__name__) for kind in type(trainer).__mro__}:
        give_up(f"the script trains with {type(trainer).__name__}, which the check cannot observe. {UNOBSERVED}")
    contain_config(trainer.args)
    _require_checkpoint(own_checkpoint, _own_output[id(trainer.args)])
    for callback in list(trainer.callback_handler.callbacks):
        if any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__):
            trainer.remove_callback(callback)


def _require_checkpoint(wanted: Any, output: str) -> None:
    """The check does not load the checkpoint from which the real job resumes, and that job must."""
    if not wanted:
        return
    folder = wanted if wanted is not True else Path(output).is_dir() and get_last_checkpoint(output)
    if not (folder and Path(folder, "trainer_state.json").is_file()):
        give_up(
            f"the real job could not start: it resumes from {folder or output}, where there is no whole checkpoint."
        )
    if Path(folder).absolute().is_relative_to(output):
        tracer.note("unseen", "the checkpoint in its own output folder from which the job resumes")
    else:
        tracer.note("named", str(Path(folder).absolute()))


def _require_trackers(config: Any) -> None:
    """A tracker's callback is made as the trainer would make it. It connects only when training begins."""
    try:
        for callback in theirs(get_reporting_integration_callbacks, config.report_to):
            theirs(callback)
    except (ImportError, RuntimeError, ValueError) as error:
        give_up(f"the real job could not start with report_to={config.report_to!r}: {error}")


def contain_config(config: Any) -> None:
    session = Session.current()
    save_without_secrets()
    _require_trackers(config)
    tracer.note("output", _own_output.setdefault(id(config), str(Path(config.output_dir).absolute())))
    output = Path(session.scratch, "output") if session.phase == "continuous" else Path(session.checkpoints)
    output.mkdir(parents=True, exist_ok=True)
    if getattr(config, "log_completions", False):
        (output / "completions").mkdir(exist_ok=True)
    harmless = {
        "output_dir": str(output),
        "report_to": [],
        "push_to_hub": False,
        "log_completions_hub_repo": None,
        "save_total_limit": None,
        "enable_jit_checkpoint": False,
    }
    for name, value in harmless.items():
        if hasattr(config, name):
            setattr(config, name, value)


@functools.cache  # once in a process
def save_without_secrets() -> None:
    """For `training_args.bin`. A resume never reads the file, and the script keeps its values.

    At `torch.save`, which a subclass's own way to save calls too; no file holds them even for a moment.
    """
    save = torch.save

    @functools.wraps(save)
    def redacting_save(obj: Any, f: Any, *arguments: Any, **keywords: Any) -> None:
        if str(f).endswith(TRAINING_ARGS_NAME) and not arguments:
            redactor = Redactor(of_setting("", getattr(obj, "__dict__", obj)))
            obj, keywords["pickle_module"] = redactor.setting("", obj), _redacting_pickle(redactor)
        save(obj, f, *arguments, **keywords)

    torch.save = redacting_save


def _redacting_pickle(redactor: Redactor) -> ModuleType:
    class Pickler(pickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            """Called for every object that is not plain data, however deep it lies."""
            if isinstance(obj, type | FunctionType | Enum | str) or type(obj) in copyreg.dispatch_table:
                return NotImplemented
            reduced = obj.__reduce_ex__(2)
            if isinstance(reduced, str):
                return reduced
            build, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
            arguments, state = redactor.setting("", arguments), redactor.setting("", state)
            items = items and iter(redactor.setting("", list(items)))
            return build, arguments, state, items, pairs and iter(redactor.setting("", dict(pairs)).items())

    module = ModuleType("redacting_pickle")
    vars(module)["Pickler"] = Pickler
    return module
