"""Takes over `Trainer.train`, and keeps the trainer away from the user's output folder, trackers and the hub."""

import functools
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from rlqual.adapters.script.hooks import UNOBSERVED
from rlqual.errors import theirs
from rlqual.recorder.run import RECORDING_VARIABLE, SESSION_VARIABLE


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
        for callback in list(self.callback_handler.callbacks):
            if any(kind.__module__.startswith("transformers.integrations") for kind in type(callback).__mro__):
                self.remove_callback(callback)
        return observe(self, lambda start: theirs(train, self, start, *arguments, **keywords), resume_from_checkpoint)

    trainer_class.__init__, trainer_class.train = contained_init, observed_train


def _require_grpo(trainer: Any) -> None:
    from rlqual.recorder.session import give_up

    grpo = sys.modules.get("trl.trainer.grpo_trainer")
    if grpo is None or not isinstance(trainer, grpo.GRPOTrainer):
        give_up(f"the script trains with {type(trainer).__name__}, which the check cannot observe. {UNOBSERVED}")


def _contain(config: Any) -> None:
    from rlqual.recorder.session import Session

    session = Session.current()
    output = Path(session.scratch, "output") if session.phase == "continuous" else Path(session.checkpoints)
    output.mkdir(parents=True, exist_ok=True)
    if getattr(config, "log_completions", False):
        (output / "completions").mkdir(exist_ok=True)
    harmless = {
        "output_dir": str(output),
        "report_to": [],
        "push_to_hub": False,
        "hub_token": None,  # a checkpoint holds the arguments
        "log_completions_hub_repo": None,
        "save_total_limit": None,
        "enable_jit_checkpoint": False,
    }
    for name, value in harmless.items():
        if hasattr(config, name):
            setattr(config, name, value)
