"""Samples as tensors: prompts padded on the left and completions on the right, and their layout before a model."""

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
    head_ids = head_logprobs = None
    if slots:
        head_ids = on_the_right([sample.candidate_ids for sample in samples], -1, slots)
        head_logprobs = on_the_right([sample.candidate_logprobs for sample in samples], -np.inf, slots)
    return PaddedBatch(
        samples=list(samples),
        input_ids=torch.cat([prompt_ids, on_the_right(completions, pad)], dim=1),
        attention_mask=attention_mask,
        position_ids=positions_of(attention_mask),
        loss_mask=generated.bool() & kept[:, None],
        advantages=torch.tensor([sample.advantage or 0.0 for sample in samples], device=device),
        sampler_logprobs=on_the_right([sample.logprobs for sample in samples], 0.0),
        head_ids=head_ids,
        head_logprobs=head_logprobs,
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


@dataclass(frozen=True)
class Layout:
    """A micro-batch before a model: padded rows, or one prefix tree that holds each shared prefix once."""

    input_ids: Tensor
    attention_mask: Tensor
    position_ids: Tensor | None
    keep: Tensor  # the positions that predict a completion's token
    source: Tensor  # [row, token]: where in the flattened [batch, kept] each token is predicted; -1 for padding


def padded_layout(batch: PaddedBatch) -> Layout:
    (rows, width), length = batch.loss_mask.shape, batch.input_ids.shape[1]
    device = batch.input_ids.device
    keep = torch.arange(length - width - 1, length - 1, device=device)
    source = torch.arange(rows * width, device=device).view(rows, width)
    source = source.masked_fill(batch.attention_mask[:, -width:] == 0, -1)
    return Layout(batch.input_ids, batch.attention_mask, batch.position_ids, keep, source)


def cheapest_layout(batch: PaddedBatch, hidden_size: int, dtype: torch.dtype) -> Layout:
    """The tree has fewer tokens, but attention over it grows with their square, so long rows stay padded."""
    tree = _Tree(batch)
    rows, length = batch.input_ids.shape
    even = 3 * max(hidden_size, 512)  # about as many keys as cost a token what its linear layers do
    nodes = len(tree.tokens)
    if nodes == 0 or nodes * (even + nodes) > rows * length * (even + length):
        return padded_layout(batch)
    return tree.layout(dtype, batch.input_ids.device)


class _Tree:
    def __init__(self, batch: PaddedBatch) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self.parents: list[int] = []
        self.source = np.full(tuple(batch.loss_mask.shape), -1)
        first_target = batch.input_ids.shape[1] - batch.loss_mask.shape[1]
        children: dict[tuple[int, int], int] = {}
        for row, (ids, mask) in enumerate(zip(batch.input_ids.tolist(), batch.attention_mask.tolist(), strict=True)):
            columns = [column for column, real in enumerate(mask) if real]
            node = -1
            for depth, column in enumerate(columns[:-1]):  # the last token predicts nothing
                parent, node = node, children.setdefault((node, ids[column]), len(self.tokens))
                if node == len(self.tokens):
                    self.tokens.append(ids[column])
                    self.depths.append(depth)
                    self.parents.append(parent)
                if columns[depth + 1] >= first_target:
                    self.source[row, columns[depth + 1] - first_target] = node

    def layout(self, dtype: torch.dtype, device: torch.device) -> Layout:
        sees = np.eye(len(self.tokens), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent >= 0:
                sees[node] |= sees[parent]
        mask = torch.where(torch.from_numpy(sees).to(device), 0.0, -torch.inf).to(dtype)
        keep = np.unique(self.source[self.source >= 0])
        source = np.where(self.source >= 0, np.searchsorted(keep, self.source), -1)
        tokens, depths = torch.tensor([[self.tokens], [self.depths]], device=device)
        kept, sources = torch.tensor(keep, device=device), torch.tensor(source, device=device)
        return Layout(tokens, mask[None, None], depths, kept, sources)
