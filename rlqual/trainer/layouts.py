"""Two ways to put a micro-batch before a model: padded rows, or one prefix tree that holds each shared prefix once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlqual.trainer.batches import PaddedBatch


@dataclass(frozen=True)
class Layout:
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
        return Layout(
            tokens, mask[None, None], depths, torch.tensor(keep, device=device), torch.tensor(source, device=device)
        )
