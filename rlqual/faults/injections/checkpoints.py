"""Faults in checkpoints and in the export."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rlqual.trainer.checkpoints import restore
from rlqual.trainer.devices import seed_everything
from rlqual.trainer.parts import Parts
from rlqual.trainer.policy import export, frozen_copy
from rlqual.trainer.worker import Worker


def after_restoring(mistake: Callable[[Worker], object]) -> Parts:
    def restore_and_err(worker: Worker, folder: Path) -> None:
        restore(worker, folder)
        mistake(worker)

    return Parts(restore=restore_and_err)


def resume_drops_optimizer() -> Parts:
    return after_restoring(lambda worker: worker.optimizer.state.clear())


def resume_moves_reference() -> Parts:
    def copy_reference(worker: Worker) -> None:
        worker.reference = frozen_copy(worker.model)

    return after_restoring(copy_reference)


def resume_reseeds_rng() -> Parts:
    def seed_again(worker: Worker) -> None:
        worker.generator.manual_seed(worker.arm.training.seed)
        seed_everything(worker.arm.training.seed + worker.team.rank)

    return after_restoring(seed_again)


def resume_skips_epoch() -> Parts:
    def find_next_epoch_spent(worker: Worker) -> None:
        prompts = len(worker.data.prompt_ids)
        worker.data.cursor += prompts
        worker.last_update -= prompts // worker.arm.training.prompts_per_update

    return after_restoring(find_next_epoch_spent)


def export_omits_adapter() -> Parts:
    def base_only(model: Any, folder: Path) -> None:
        export(copy.deepcopy(model).unload(), folder)

    return Parts(export=base_only)


def resume_drops_old_logprobs() -> Parts:
    def forget_them(worker: Worker) -> None:
        if worker.batch is not None:
            worker.batch.old_logprobs.clear()

    return after_restoring(forget_them)


def export_rounded_to_bf16() -> Parts:
    return Parts(export=lambda model, folder: export(copy.deepcopy(model).to(torch.bfloat16), folder))
