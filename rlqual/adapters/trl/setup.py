"""Sets a trainer up for its short run."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from rlqual.adapters.trl.declaration import declare
from rlqual.adapters.trl.limits import require_observable
from rlqual.adapters.trl.optimizer import deepspeed_config, has_own_scheduler
from rlqual.adapters.trl.short_run import ShortRun, encode, evaluation_prompts, in_style_of, plan, read_rows, shortened
from rlqual.capture.prompts import name_of, overlap
from rlqual.capture.script_phase import Data
from rlqual.capture.session import Options
from rlqual.evidence.declaration import Declaration

_OWN_CHECKPOINT = "The script resumes from a checkpoint of its own; the check starts from the model as it is loaded."


@dataclass(frozen=True)
class Setup:
    run: ShortRun
    declared: Declaration
    data: Data


def set_up(trainer: Any, options: Options, resumes_by_itself: bool) -> Setup:
    require_observable(trainer)
    config, found = trainer.args, read_rows(trainer.train_dataset)
    scales_loss = (
        trainer.accelerator.scaler is not None or deepspeed_config(trainer).get("fp16", {}).get("enabled") is True
    )
    run = plan(config, found, options, has_own_scheduler(trainer), scales_loss)
    declared = declare(trainer, run, [found.names[row] for row in run.cut] if found.names and run.cut else found.names)
    if found.names and trainer.eval_dataset is not None:
        shared = overlap(map(name_of, evaluation_prompts(trainer.eval_dataset)), found.names)
        declared = replace(declared, data=replace(declared.data, evaluation_overlap=shared))
    if resumes_by_itself:
        declared.notes.append(_OWN_CHECKPOINT)

    heldout: Any = [in_style_of(found.prompts[0], row["prompt"]) for row in options.heldout] or None
    if heldout is None and trainer.eval_dataset is not None:
        heldout = evaluation_prompts(trainer.eval_dataset)
    spare = [prompt for prompt in found.prompts if prompt is not None]  # an environment's rows need have none

    if run.cut:
        trainer.train_dataset = trainer.train_dataset.select(run.cut, keep_in_memory=True)
        config.max_steps = run.job.updates  # the schedule keeps the length that the whole data set gives it
    if run.events.sync_steps:
        config.ref_model_sync_steps = run.events.sync_steps
    if config.save_strategy == "best":  # which would overrule the checkpoint that the split asks for
        config.save_strategy = type(config.save_strategy)("no")
    config.load_best_model_at_end = False
    trainer.eval_dataset = shortened(trainer.eval_dataset)
    return Setup(run, declared, Data(found.sha256, functools.partial(encode, trainer), heldout, spare))
