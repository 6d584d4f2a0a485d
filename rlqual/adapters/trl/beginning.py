"""Sets a trainer up for its short run, and begins the phase's record."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from rlqual.adapters.trl import exporting, rows
from rlqual.adapters.trl.declaring import declare, live_settings, tokenizer_of
from rlqual.adapters.trl.limits import is_single_turn, require_observable
from rlqual.adapters.trl.planning import plan
from rlqual.adapters.trl.rewards import Rewards
from rlqual.capture.script_phase import Data, ScriptPhase
from rlqual.capture.session import Session

_OWN_CHECKPOINT = "The script resumes from a checkpoint of its own; the check starts from the model as it is loaded."


def begin(
    trainer: Any, session: Session, rewards: Rewards, resumes_by_itself: bool
) -> tuple[ScriptPhase, Callable[[], dict[str, Any]]]:
    """The phase, and a function that reads the trainer's settings back."""
    require_observable(trainer)
    config, found = trainer.args, rows.read_rows(trainer.train_dataset)
    run = plan(config, found, session.options)
    names = [found.names[row] for row in run.cut] if found.names and run.cut else found.names
    declared = declare(trainer, run, names if is_single_turn(trainer) else None)
    declared = dataclasses.replace(declared, notes=declared.notes + [_OWN_CHECKPOINT] * resumes_by_itself)

    heldout: Any = [rows.in_style_of(found.prompts[0], row["prompt"]) for row in session.options.heldout] or None
    if heldout is None and trainer.eval_dataset is not None:
        heldout = rows.evaluation_prompts(trainer.eval_dataset)
    template = {"chat_template": getattr(trainer, "chat_template", None), **(config.chat_template_kwargs or {})}
    encode = functools.partial(rows.encode, tokenizer_of(trainer), template)
    data = Data(found.sha256, encode, heldout, found.prompts, encodes_samples=is_single_turn(trainer))

    if run.cut:
        trainer.train_dataset = trainer.train_dataset.select(run.cut, keep_in_memory=True)
        config.max_steps = run.job.updates  # the schedule keeps the length that the whole data set gives it
    if run.sync_steps:
        config.ref_model_sync_steps = run.sync_steps
    if config.save_strategy == "best":  # which would overrule the checkpoint that the split asks for
        config.save_strategy = type(config.save_strategy)("no")
    config.load_best_model_at_end = False
    trainer.eval_dataset = rows.shortened(trainer.eval_dataset)

    phase = ScriptPhase(
        session,
        declared,
        trainer.model,
        data,
        rescore=None if "reward-replay" in declared.absent else rewards,
        export=functools.partial(exporting.export, trainer) if exporting.can_export(trainer.model) else None,
        tokenizer=tokenizer_of(trainer),
    )
    return phase, functools.partial(live_settings, trainer, run)
