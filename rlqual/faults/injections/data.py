"""Faults in which prompts are drawn, and which tokens are trained."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from rlqual.evidence.trajectories import Trajectory
from rlqual.trainer.batches import PaddedBatch
from rlqual.trainer.parts import Parts, collate
from rlqual.trainer.task import DataOrder
from rlqual.trainer.worker import Worker


def epoch_wrap_short_batch() -> Parts:
    class NeverFilled(DataOrder):
        def take(self, count: int) -> list[tuple[str, int]]:
            left_in_epoch = len(self.prompt_ids) - self.cursor % len(self.prompt_ids)
            return super().take(count)[:left_in_epoch]

    return Parts(data_order=NeverFilled)


def prompt_completion_mispaired() -> Parts:
    def by_place_in_the_file(worker: Worker, samples: Sequence[Trajectory]) -> PaddedBatch:
        rows, first = worker.data.prompt_ids, worker.data.cursor - worker.arm.training.prompts_per_update
        return collate(worker, [replace(each, prompt_id=rows[(first + each.group) % len(rows)]) for each in samples])

    return Parts(collate=by_place_in_the_file)


def retokenised_completion() -> Parts:
    def through_text(worker: Worker, samples: Sequence[Trajectory]) -> PaddedBatch:
        tokenizer = worker.task.tokenizer
        encoded = [tokenizer(tokenizer.decode(each.completion), add_special_tokens=False).input_ids for each in samples]
        return collate(
            worker, [replace(s, tokens=np.append(s.prompt, ids)) for s, ids in zip(samples, encoded, strict=True)]
        )

    return Parts(collate=through_text)


def eos_masked_as_pad() -> Parts:
    def masking_by_id(worker: Worker, samples: Sequence[Trajectory]) -> PaddedBatch:
        batch = collate(worker, samples)
        completions = batch.input_ids[:, -batch.loss_mask.shape[1] :]
        return replace(batch, loss_mask=completions != worker.task.pad_token)

    return Parts(collate=masking_by_id)


def mask_shifted_by_one() -> Parts:
    def masking_inputs(worker: Worker, samples: Sequence[Trajectory]) -> PaddedBatch:
        batch = collate(worker, samples)
        return replace(batch, loss_mask=torch.nn.functional.pad(batch.loss_mask[:, :-1], (1, 0)))

    return Parts(collate=masking_inputs)


def same_shuffle_every_epoch() -> Parts:
    class NeverReshuffled(DataOrder):
        def take(self, count: int) -> list[tuple[str, int]]:
            size = len(self.prompt_ids)
            first = DataOrder(self.prompt_ids, self.shuffle, self.seed).take(size)
            drawn = range(self.cursor, self.cursor + count)
            self.cursor += count
            return [(first[place % size][0], place // size) for place in drawn]

    return Parts(data_order=NeverReshuffled)
