"""Other correct ways to train, for the healthy cases that the built-in trainer would never show."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from rlqual.recipe.schema import Objective
from rlqual.trainer.parts import Parts, collate


def flat_group_residue() -> Parts:
    def in_float32(rewards: Sequence[float | None], groups: Sequence[int], objective: Objective) -> list[float]:
        grouped = torch.tensor(rewards, dtype=torch.float32).view(len(set(groups)), -1)
        centred = grouped - grouped.mean(1, keepdim=True)
        return (centred / (grouped.std(1, keepdim=True) + objective.std_eps)).flatten().tolist()

    return Parts(advantages=in_float32)


def rotary_left_padding() -> Parts:
    return Parts(collate=lambda worker, samples: replace(collate(worker, samples), position_ids=None))
