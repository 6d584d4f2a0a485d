"""Samples as padded tensors: prompts padded on the left, completions on the right."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlqual.evidence.records import Sample
from rlqual.models.decoder import positions_of


@dataclass(frozen=True)
class MicroBatch:
    samples: list[Sample]
    input_ids: Tensor  # [row, position]
    attention_mask: Tensor
    position_ids: Tensor | None
    loss_mask: Tensor  # [row, token], over the last positions: column c scores the token at that column
    advantages: Tensor  # [row]
    sampler_logprobs: Tensor  # [row, token]
    head_ids: Tensor | None = None  # [row, token, candidate]; -1 in unused slots
    head_logprobs: Tensor | None = None  # the sampler's; -inf in unused slots


def pad_samples(
    prompts: Sequence[list[int]], samples: Sequence[Sample], *, pad: int, mask_truncated: bool, device: torch.device
) -> MicroBatch:
    width = max(1, *(len(sample.tokens) for sample in samples))

    def on_the_right(rows: Sequence[list[Any]], filler: Any) -> Tensor:
        return torch.tensor([(row + [filler] * width)[:width] for row in rows], device=device)

    prompt_ids, prompt_mask = left_pad(prompts, pad, device)
    generated = on_the_right([[True] * len(sample.tokens) for sample in samples], False)
    kept = torch.tensor([not (mask_truncated and sample.finish == "length") for sample in samples], device=device)
    attention_mask = torch.cat([prompt_mask, generated.long()], dim=1)
    slots = max((len(ids) for sample in samples for ids in sample.candidate_ids or ()), default=1)

    def heads(rows: Sequence[list[list[Any]] | None], filler: Any) -> Tensor | None:
        if all(row is None for row in rows):
            return None
        filled = [[head + [filler] * (slots - len(head)) for head in row or ()] for row in rows]
        return on_the_right(filled, [filler] * slots)

    return MicroBatch(
        samples=list(samples),
        input_ids=torch.cat([prompt_ids, on_the_right([sample.tokens for sample in samples], pad)], dim=1),
        attention_mask=attention_mask,
        position_ids=positions_of(attention_mask),
        loss_mask=generated & kept[:, None],
        advantages=torch.tensor([sample.advantage or 0.0 for sample in samples], device=device),
        sampler_logprobs=on_the_right([sample.logprobs or [] for sample in samples], 0.0),
        head_ids=heads([sample.candidate_ids for sample in samples], -1),
        head_logprobs=heads([sample.candidate_logprobs for sample in samples], -torch.inf),
    )


def filler_batch(device: torch.device) -> MicroBatch:
    """One row that any objective can compute, with nothing in its loss mask."""
    sample = Sample(-1, -1, "", [0], [0], "length", logprobs=[0.0], candidate_ids=[[0]], candidate_logprobs=[[0.0]])
    return pad_samples([[0]], [sample], pad=0, mask_truncated=True, device=device)


def left_pad(rows: Sequence[Sequence[int]], pad: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and attention mask."""
    width = max(map(len, rows))
    ids = [[pad] * (width - len(row)) + list(row) for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)
