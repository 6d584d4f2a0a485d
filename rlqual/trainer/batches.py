"""Samples as padded tensors: prompts padded on the left, completions on the right."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlqual.evidence.trajectories import Trajectory
from rlqual.models.decoder import positions_of


@dataclass(frozen=True)
class PaddedBatch:
    samples: list[Trajectory]
    input_ids: Tensor  # [row, position]
    attention_mask: Tensor
    position_ids: Tensor | None
    loss_mask: Tensor  # [row, token], over the last positions: column c scores the token at that column
    advantages: Tensor  # [row]
    sampler_logprobs: Tensor  # [row, token]
    head_ids: Tensor | None = None  # [row, token, candidate]; -1 in unused slots
    head_logprobs: Tensor | None = None  # the sampler's; -inf in unused slots


def pad_samples(
    prompts: Sequence[list[int]], samples: Sequence[Trajectory], *, pad: int, mask_truncated: bool, device: torch.device
) -> PaddedBatch:
    completions = [sample.completion for sample in samples]
    width = max(1, *map(len, completions))

    def on_the_right(rows: Sequence[Any], filler: float, *trailing: int) -> Tensor:
        padded = np.full((len(rows), width, *trailing), filler, np.int64 if isinstance(filler, int) else np.float32)
        for place, row in enumerate(rows):
            if row is not None:
                padded[place][tuple(slice(size) for size in row.shape)] = row[:width]
        return torch.tensor(padded, device=device)

    prompt_ids, prompt_mask = left_pad(prompts, pad, device)
    generated = on_the_right([np.ones(len(completion)) for completion in completions], 0)
    kept = torch.tensor([not (mask_truncated and sample.finish == "length") for sample in samples], device=device)
    attention_mask = torch.cat([prompt_mask, generated], dim=1)
    slots = max((sample.candidate_ids.shape[1] for sample in samples if sample.candidate_ids is not None), default=0)
    return PaddedBatch(
        samples=list(samples),
        input_ids=torch.cat([prompt_ids, on_the_right(completions, pad)], dim=1),
        attention_mask=attention_mask,
        position_ids=positions_of(attention_mask),
        loss_mask=generated.bool() & kept[:, None],
        advantages=torch.tensor([sample.advantage or 0.0 for sample in samples], device=device),
        sampler_logprobs=on_the_right([sample.logprobs for sample in samples], 0.0),
        head_ids=on_the_right([sample.candidate_ids for sample in samples], -1, slots) if slots else None,
        head_logprobs=on_the_right([sample.candidate_logprobs for sample in samples], -np.inf, slots)
        if slots
        else None,
    )


def filler_batch(device: torch.device) -> PaddedBatch:
    """One row that any objective can compute, with nothing in its loss mask."""
    head = {"candidate_ids": np.zeros((1, 1), int), "candidate_logprobs": np.zeros((1, 1))}
    sample = Trajectory.of([0], [0], None, [0.0], finish="length", id=-1, group=-1, **head)
    return pad_samples([[0]], [sample], pad=0, mask_truncated=True, device=device)


def left_pad(rows: Sequence[Sequence[int]], pad: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and attention mask."""
    width = max(map(len, rows))
    ids = [[pad] * (width - len(row)) + list(row) for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)
