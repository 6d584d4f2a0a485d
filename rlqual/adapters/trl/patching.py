"""Takes over `Trainer.train`, and keeps the trainer away from the user's output folder, trackers and the hub."""

import functools
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from rlqual.adapters.script.causes import UNOBSERVED
from rlqual.capture import RECORDING_VARIABLE, SESSION_VARIABLE
from rlqual.errors import theirs
from rlqual.guard import tracer

_own_output: dict[int, str] = {}  # the real job's folder, by the id of its configuration


def patch(trainer_class: Any) -> None:
    """Runs while transformers is still being imported, so all else is imported later."""
    construct, train = trainer_class.__init__, trainer_class.train

    @functools.wraps(construct)
    def contained_init(self: Any, *arguments: Any, **keywords: Any) -> None:
        config = theirs(inspect.signature(construct).bind, self, *arguments, **keywords).arguments.get("args")
        if config is not None and SESSION_VARIABLE in os.environ:
            _contain(config)
        theirs(construct, self, *arguments, **keywords)

    @functools.wraps(train)
    def observed_train(self: Any, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if SESSION_VARIABLE not in os.environ or RECORDING_VARIABLE in os.environ:
            return theirs(train, self, resume_from_checkpoint, *arguments, **keywords)
        _require_grpo(self)
        from rlqual.adapters.trl.observer import observe

        _contain(self.args)
        _require_checkpoint(resume_from_checkpoint, _own_output[id(self.args)])
        for callback in list(self.callback_handler.callbacks):
            if any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__):
                self.remove_callback(callback)
        return observe(self, lambda start: theirs(train, self, start, *arguments, **keywords), resume_from_checkpoint)

    trainer_class.__init__, trainer_class.train = contained_init, observed_train


def _require_grpo(trainer: Any) -> None:
    from rlqual.capture.session import give_up

    grpo = sys.modules.get("trl.trainer.grpo_trainer")
    if grpo is None or not isinstance(trainer, grpo.GRPOTrainer):
        give_up(f"the script trains with {type(trainer).__name__}, which the check cannot observe. {UNOBSERVED}")


def _require_checkpoint(wanted: Any, output: str) -> None:
    """The check does not load the checkpoint from which the real job resumes, and that job must."""
    from transformers.trainer_utils import get_last_checkpoint

    from rlqual.capture.session import give_up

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
    from transformers.integrations.integration_utils import get_reporting_integration_callbacks

    from rlqual.capture.session import give_up

    try:
        for callback in theirs(get_reporting_integration_callbacks, config.report_to):
            theirs(callback)
    except (ImportError, RuntimeError, ValueError) as error:
        give_up(f"the real job could not start with report_to={config.report_to!r}: {error}")


def _contain(config: Any) -> None:
    from rlqual.adapters.trl.arguments import save_without_secrets
    from rlqual.capture.session import Session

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
